"""Throwaway servers and faulty networks for tests, drills and benchmarks."""
