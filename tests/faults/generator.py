"""A seeded, endless sequence of input records. Times are in Unix milliseconds."""

import itertools
import random
from collections import deque
from typing import NamedTuple

from recommender.events import DAY, HOUR, SECOND

PRIVATE_ITEM_PREFIX = "private-"  # Only one user buys such an item, and that user is later erased.

_USER_COUNT = 1000
_ITEM_COUNT = 600
_START_TIME = 1_400_025_600 * SECOND
# Every time is within a minute of a multiple of this step, except that of the last purchase. So no rating
# then crosses a time-group boundary while the stream time advances with the wall clock.
_TIME_STEP = 6 * HOUR
_RANDOM_RECORDS_PER_STEP = 55
_MAX_LAUNCH_DELAY = 10 * DAY
_UNREACHED_LAUNCH_TIME = 4_102_444_800 * SECOND  # 2100
_RESEND_OFFSETS = [250, 9250, -_TIME_STEP]
_UNDATED_OFFSET = 30_001  # from the start of a step: after its dated events, and not a whole second
_STEPS_UNTIL_ERASURE = 20
_NOT_JSON = b"not json"
_INVALID_VALUES = [
    _NOT_JSON,
    b'{"user_id": "u1"}',
    b'{"type": "unknown", "user_id": "u1", "item_id": "i1"}',
    b'{"type": "refund", "user_id": "u1"}',
    b"\xff",
]

_BUY = {}
_REFUND = {"type": "refund"}
_ERASE = {"type": "erase", "item_id": None}
_UNDATED_SEQUENCES = [
    [_BUY, _REFUND, _BUY],
    [_BUY, _REFUND, _BUY, _REFUND],
    [_REFUND, _BUY],
    [_BUY, {"type": "cancellation"}, _BUY],
    [{"quantity": 2}, _REFUND | {"quantity": 1}, _REFUND | {"quantity": 1}],
    [{"quantity": 3}, _REFUND | {"quantity": 1}, _REFUND | {"quantity": 1}],
    [_BUY, _ERASE, _BUY],
    [_BUY, _REFUND, _BUY, _ERASE],
]


class InputRecord(NamedTuple):
    """One record for the topic of `role`.

    With `record_time`, `event` is sent without its `timestamp`, which is the time that freshrec must give it.
    """

    role: str
    event: dict | bytes | None  # a dict if it is valid
    key: str | None = None
    record_time: int | None = None


class EventGenerator:
    """Generates orders, their copies and reversals, erasures, item changes and invalid records."""

    def __init__(self, seed):
        self.current_time = _START_TIME
        self._rng = random.Random(seed)
        self._purchases = []
        self._reversals = []
        self._pending_erasures = deque()

    def generate_step(self):
        """Advance `current_time`, and return the records of the new time step."""
        self.current_time += _TIME_STEP
        records = [self._generate_random_record() for _ in range(_RANDOM_RECORDS_PER_STEP)]
        # The sequence is spread over the step, so that batch boundaries and faults fall inside it.
        sequence = self._generate_undated_sequence()
        for index, record in zip(itertools.count(0, len(records) // len(sequence)), sequence, strict=False):
            records.insert(index, record)
        records.append(self._generate_private_purchase())
        if len(self._pending_erasures) > _STEPS_UNTIL_ERASURE:
            records.append(self._pending_erasures.popleft())
        return records

    def generate_last_records(self):
        """Return the pending erasures, and a purchase that sets the final stream time."""
        time = self.current_time + _MAX_LAUNCH_DELAY + _TIME_STEP // 2
        purchase = {"user_id": "u0", "item_id": "i0", "timestamp": time}
        return [*self._pending_erasures, InputRecord("purchases", purchase)]

    def _generate_random_record(self):
        rng = self._rng
        time = self.current_time - _TIME_STEP * int(rng.expovariate(0.05))

        # The thresholds are the cumulative probabilities of the record types.
        sample = rng.random()
        if sample < 0.01:
            return InputRecord(rng.choice(["purchases", "items"]), _NOT_JSON if sample < 0.003 else None)
        if sample < 0.02:
            return InputRecord("purchases", rng.choice(_INVALID_VALUES))
        if sample < 0.03:
            time = rng.choice([time, self.current_time + 200 * _TIME_STEP])
            event = {"type": "erase", "user_id": self._choose_user_id(), "timestamp": time}
        elif sample < 0.045:
            return InputRecord("items", self._generate_item_change(time))
        elif sample < 0.19 and self._purchases:
            event = self._generate_reversal(rng.choice(self._purchases), time)
            self._reversals.append(event)
        elif sample < 0.22 and self._reversals:
            event = self._generate_copy(rng.choice(self._reversals))
        elif sample < 0.3 and self._purchases:
            event = self._generate_copy(rng.choice(self._purchases))
        else:
            event = self._generate_purchase(time)
            self._purchases.append(event)
        return InputRecord("purchases", event)

    def _generate_item_change(self, time):
        rng = self._rng
        change = {"item_id": self._choose_item_id(), "timestamp": time}
        if rng.random() < 0.7:
            return change | {"available": rng.random() < 0.7}
        is_reached = rng.random() < 0.8
        return change | {"launched_at": time + _MAX_LAUNCH_DELAY if is_reached else _UNREACHED_LAUNCH_TIME}

    def _generate_purchase(self, time):
        rng = self._rng
        item_ids = sorted({self._choose_item_id() for _ in range(rng.choice([1, 1, 1, 2, 4]))})
        purchase = {"user_id": self._choose_user_id(), "item_ids": item_ids, "timestamp": time}
        if rng.random() < 0.6:
            purchase["order_id"] = f"order-{len(self._purchases)}"
        if rng.random() < 0.6:
            purchase["quantity"] = rng.choice([1, 2, 3, 12])
            purchase["value"] = purchase["quantity"] * 9.5
        return purchase

    def _generate_reversal(self, purchase, time):
        """Return a refund or cancellation of some units, one item or the whole order of `purchase`."""
        rng = self._rng
        reversal = {"type": "refund", "user_id": purchase["user_id"], "timestamp": time}
        if rng.random() < 0.25:
            reversal["type"] = "cancellation"
            reversal["timestamp"] = rng.choice([time, purchase["timestamp"]])
        if "order_id" in purchase and rng.random() < 0.7:
            reversal["order_id"] = purchase["order_id"]
            if rng.random() < 0.3:
                return reversal
        reversal["item_id"] = rng.choice(purchase["item_ids"])
        if reversal["type"] == "refund" and rng.random() < 0.6:
            reversal["quantity"] = rng.choice([1, 1, 2])
        return reversal

    def _generate_copy(self, event):
        """Return `event` as another source sends it: with another timestamp, if it has an order id."""
        offset = self._rng.choice(_RESEND_OFFSETS) if "order_id" in event else 0
        return event | {"timestamp": event["timestamp"] + offset}

    def _generate_undated_sequence(self):
        """Return keyed records with one record time, whose outcome depends on their order."""
        item_id = self._choose_item_id()
        record_time = self.current_time + _UNDATED_OFFSET
        if self._rng.random() < 0.1:
            changes = [
                {"item_id": item_id, "available": is_available, "timestamp": record_time + index}
                for index, is_available in enumerate(self._rng.sample([True, False], 2))
            ]
            return [InputRecord("items", change, item_id, record_time) for change in changes]

        user_id = self._choose_user_id()
        records = []
        time = record_time
        for fields in self._rng.choice(_UNDATED_SEQUENCES):
            event = {"user_id": user_id, "item_id": item_id, "timestamp": time} | fields
            records.append(InputRecord("purchases", event, user_id, record_time))
            time += "type" in fields  # What follows a reversal or an erasure is a millisecond later.
        return records

    def _generate_private_purchase(self):
        """Return a new user's purchase of a common item and a private one, and queue the user's erasure."""
        fields = {"user_id": f"erased-{self.current_time}", "timestamp": self.current_time}
        self._pending_erasures.append(InputRecord("purchases", fields | {"type": "erase"}))
        item_ids = [self._choose_item_id(), f"{PRIVATE_ITEM_PREFIX}{self.current_time}"]
        return InputRecord("purchases", fields | {"item_ids": item_ids})

    def _choose_user_id(self):
        return f"u{self._rng.randrange(_USER_COUNT)}"

    def _choose_item_id(self):
        return f"i{int(_ITEM_COUNT * self._rng.random() ** 2)}"
