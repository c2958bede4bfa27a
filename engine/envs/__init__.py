"""Environments: the batched protocol, the built-in Two Rooms, and Gymnasium environments in worker processes."""
