"""Renders scenes and charts to terminal cells, and cells to pixels, for the CLI, the TUI, PNG and GIF."""
