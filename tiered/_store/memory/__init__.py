"""The shared tier without a server, for `memory://`."""
