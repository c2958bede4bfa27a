"""Widgets that the screens share. They post messages and never access their screen's state."""
