"""Reads and writes, each written once for one key or many, blocking or async."""
