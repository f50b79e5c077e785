"""Benchmarks and fixture makers. They are not installed with kzoo."""
