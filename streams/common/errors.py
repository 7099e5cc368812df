"""Pipeline errors after which the supervisor restarts a worker."""


class BrokerError(Exception):
    """Kafka cannot be used. The message is one line that tells the operator what to do."""


class StalledError(Exception):
    """An activity that the watchdog monitors has made no progress within the stall timeout."""
