"""The screen of each tab."""
