"""The in-process tier."""
