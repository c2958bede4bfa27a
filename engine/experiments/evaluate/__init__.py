"""Evaluation: running an agent on episodes of an environment."""
