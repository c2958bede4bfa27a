"""Bundled checkpoints, rooms, presets and measured results."""
