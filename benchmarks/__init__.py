"""Benchmarks of a checkout. docs/performance.md says how to run them."""
