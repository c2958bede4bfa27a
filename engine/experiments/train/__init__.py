"""Training: the optimization loop, validation, and the resumable job."""
