"""The Textual interface: an app with one screen for each tab."""
