"""Diagnostics of a model's latents, predictions and failed episodes."""
