"""Forward notifications to a push service: python push_sender.py URL [BROKERS [TOPIC]]"""

import json
import sys
import time
from datetime import UTC, datetime
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from confluent_kafka import Consumer

# One day, so that this consumer keeps its partitions while it retries.
MAX_POLL_INTERVAL_MS = 86_400_000
RETRY_DELAY_SECONDS = 1
REQUEST_TIMEOUT_SECONDS = 10
PERMANENT_ERROR_STATUSES = (400, 410, 422)  # The notification itself was rejected, so a retry would fail.


def main(url: str, brokers: str = "localhost:9092", topic: str = "freshrec.notifications") -> None:
    """Post each notification of `topic` to `url`, and retry until it is accepted, is rejected or expires."""
    consumer = Consumer(
        {
            "bootstrap.servers": brokers,
            "group.id": f"{topic}.push",
            "auto.offset.reset": "earliest",
            "enable.auto.offset.store": False,
            "max.poll.interval.ms": MAX_POLL_INTERVAL_MS,
        }
    )
    consumer.subscribe([topic])
    while True:
        record = consumer.poll(1.0)
        if record is None or record.error():
            continue
        notification = json.loads(record.value())
        expires_at = datetime.fromisoformat(notification["expires_at"])
        while datetime.now(UTC) < expires_at and not post_notification(url, notification):
            time.sleep(RETRY_DELAY_SECONDS)
        # The offset is stored last, so a crash can repeat a notification but cannot drop one.
        consumer.store_offsets(record)


def post_notification(url: str, notification: dict[str, str]) -> bool:
    """Post `notification` to `url`. Return False if the request failed and should be retried."""
    body = {"to": notification["user_id"], "text": notification["title"] or notification["item_id"]}
    # A repeated notification has the same id, so the service can deduplicate it.
    headers = {"Content-Type": "application/json", "Idempotency-Key": notification["notification_id"]}
    try:
        urlopen(Request(url, json.dumps(body).encode(), headers), timeout=REQUEST_TIMEOUT_SECONDS).close()
    except OSError as error:
        print(f"Not pushed: {error}", file=sys.stderr)
        return isinstance(error, HTTPError) and error.code in PERMANENT_ERROR_STATUSES
    return True


if __name__ == "__main__":
    main(*sys.argv[1:])
