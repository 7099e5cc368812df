"""Signal handling for graceful shutdown."""

import asyncio
import signal


def install_stop_signal_handlers() -> asyncio.Event:
    """Return an event that SIGTERM or SIGINT sets. Requires a running event loop."""
    stop_event = asyncio.Event()
    loop = asyncio.get_running_loop()
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(signal_number, stop_event.set)
    return stop_event
