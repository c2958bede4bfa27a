"""Plain-text formatting that the CLI, the TUI and reports share."""
