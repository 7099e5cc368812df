"""The exceptions that the store raises."""


class StoreError(Exception):
    """Redis cannot be used. The message is one line for the operator, and names the fix."""


class StoreLostError(StoreError):
    """Redis is unreachable, or no longer holds the state that this process loaded. A reload may succeed."""


class LogTrimmedError(StoreError):
    """The log was trimmed past a reader's position, so the reader must reload the saved interactions."""


class NewerStoreError(StoreError):
    """A later release has written to the store. Retrying cannot succeed."""


class FencedError(Exception):
    """A write was rejected because its lease has ended, usually by another worker's claim on a shard."""
