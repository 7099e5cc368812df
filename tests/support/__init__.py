"""Helpers that the tests share."""

from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[2]
