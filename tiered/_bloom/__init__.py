"""The Bloom filter."""
