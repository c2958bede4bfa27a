"""The built-in world: room layouts, dynamics and rendering. Models and label-free cost functions never import it."""
