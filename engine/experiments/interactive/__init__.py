"""Episodes that a user watches or steers, as snapshots for `lab plan` and the TUI."""
