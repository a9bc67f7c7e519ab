"""Benchmarks of stream-nb against its peers. docs/performance.md describes the method."""
