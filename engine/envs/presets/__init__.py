"""The benchmark presets. `catalog` describes them; the other modules wrap the real packages in worker processes."""
