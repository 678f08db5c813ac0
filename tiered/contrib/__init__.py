"""Integrations, each behind an extra."""
