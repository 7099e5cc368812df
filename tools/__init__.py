"""Kafka and Redis servers on loopback, for development, tests and benchmarks. Not part of the wheel."""
