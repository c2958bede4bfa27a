"""The command line and the terminal lab."""
