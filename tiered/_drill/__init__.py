"""Outage drills."""
