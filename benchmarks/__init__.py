"""Benchmarks: ``python -m benchmarks [TOPIC...] [--quick]``."""
