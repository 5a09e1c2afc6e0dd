"""Measurements made with real runs. docs/benchmarks.md has the commands and the figures."""
