"""Run directories and detached training jobs. Nothing here imports torch."""
