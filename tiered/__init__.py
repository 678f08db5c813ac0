"""A two-tier cache for services that run on many instances."""
