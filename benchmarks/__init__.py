"""Benchmarks of tiered beside its peers. Run `python -m benchmarks --help`."""
