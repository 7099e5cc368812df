"""Keep each user's current list: python subscriber.py [BROKERS [TOPIC]]"""

import json
import sys
import uuid

from confluent_kafka import Consumer


def main(brokers: str = "localhost:9092", topic: str = "freshrec.recommendations") -> None:
    """Read `topic` from `brokers`, and print a user's list as a line of JSON whenever it changes."""
    # The lists are only in memory, so each start reads the compacted topic from its beginning.
    consumer = Consumer(
        {
            "bootstrap.servers": brokers,
            "group.id": str(uuid.uuid4()),
            "auto.offset.reset": "earliest",
            "enable.auto.commit": False,
        }
    )
    consumer.subscribe([topic])
    versions: dict[str, int] = {}
    lists: dict[str, list[str]] = {}
    while True:
        record = consumer.poll(1.0)
        if record is None or record.error():
            continue
        user_id = record.key().decode()
        # A tombstone has no value, and carries its version in a header.
        message = json.loads(record.value()) if record.value() else None
        version = message["version"] if message else int(dict(record.headers())["version"])
        if version <= versions.get(user_id, 0):
            continue  # a duplicate, or a stale list
        versions[user_id] = version
        if message:
            lists[user_id] = [item["item_id"] for item in message["items"]]
        else:
            lists.pop(user_id, None)  # The user has been erased.
        print(json.dumps({"user_id": user_id, "items": lists.get(user_id)}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
