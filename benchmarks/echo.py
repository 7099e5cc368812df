"""The latency baseline, which only forwards records: python -m benchmarks.echo BROKER PREFIX"""

import sys

from confluent_kafka import Consumer, Producer


def main() -> None:
    """Copy each record of the purchases topic to the recommendations topic, until killed."""
    broker, prefix = sys.argv[1:]
    consumer = Consumer({"bootstrap.servers": broker, "group.id": prefix, "auto.offset.reset": "earliest"})
    producer = Producer({"bootstrap.servers": broker, "linger.ms": 2, "enable.idempotence": True})
    consumer.subscribe([f"{prefix}.purchases"])
    while True:
        for record in consumer.consume(num_messages=1000, timeout=0.001):
            if not record.error():
                producer.produce(f"{prefix}.recommendations", record.value(), record.key())
        producer.poll(0)


if __name__ == "__main__":
    main()
