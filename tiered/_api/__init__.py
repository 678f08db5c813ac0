"""The objects that users call."""
