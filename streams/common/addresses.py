"""Parsing of HOST:PORT addresses."""

_MAX_PORT = 65_535


def split_address(address: str) -> tuple[str, int]:
    """Return the host and the port of `address`, or raise ValueError.

    The host is empty for a port alone, and an IPv6 host keeps its brackets.
    """
    host, _, port = address.rpartition(":")
    if "/" in host or not port.isdecimal() or int(port) > _MAX_PORT:
        raise ValueError("give HOST:PORT, such as 127.0.0.1:8080")
    return host, int(port)
