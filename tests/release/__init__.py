"""Compatibility with release 0.1.0 (commit 08f2025): its stored data and its documented examples."""
