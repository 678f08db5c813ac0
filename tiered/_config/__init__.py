"""Settings: their defaults, their sources and their validation."""
