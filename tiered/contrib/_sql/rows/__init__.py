"""Looks up the rows that a statement changes, for the rules that name columns."""
