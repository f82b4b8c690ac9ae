"""Benchmarks. Run `python -m benchmarks`."""
