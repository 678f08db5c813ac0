"""The tiered command."""
