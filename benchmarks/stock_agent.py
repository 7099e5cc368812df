"""A stock Faust agent that only counts events: python -m benchmarks.stock_agent BROKER TOPIC COUNT"""

import os
import sys
from collections.abc import AsyncIterable

import faust

_STDOUT_DESCRIPTOR = 1


def main() -> None:
    """Consume TOPIC until killed, and print the event count after the first event and after COUNT events."""
    broker = sys.argv[1]
    topic = sys.argv[2]
    expected_count = int(sys.argv[3])
    app = faust.App(topic, broker=f"kafka://{broker}", web_enabled=False)

    async def count_events(events: AsyncIterable[object]) -> None:
        event_count = 0
        async for _ in events:
            event_count += 1
            if event_count in (1, expected_count):
                os.write(_STDOUT_DESCRIPTOR, b"%d\n" % event_count)  # Faust redirects sys.stdout.

    app.agent(app.topic(topic))(count_events)
    faust.Worker(app, loglevel="error", quiet=True).execute_from_commandline()


if __name__ == "__main__":
    main()
