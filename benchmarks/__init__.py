"""Benchmarks of freshrec and its peers. docs/speed.md and docs/benchmarks.md give methods and results."""
