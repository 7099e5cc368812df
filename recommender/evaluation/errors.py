"""Evaluation errors, in a module that the CLI can import without loading numba."""


class TooLittleDataError(ValueError):
    """The history yields no test cases. The message says what is missing."""
