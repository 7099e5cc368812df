"""The exception that commands report as a one-line message, without a traceback."""


class InputError(Exception):
    """An invalid setting, file or argument. The message is one line that states how to correct it."""
