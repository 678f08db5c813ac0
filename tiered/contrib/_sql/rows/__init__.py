"""Which rows a statement changes."""
