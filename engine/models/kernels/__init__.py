"""Fused kernels for the built-in models. They take raw weights; `engine.models.dispatch` decides when one may run."""
