"""Convert between the reference's `Interaction` tuples and the engine's event batches."""

import numpy as np

from recommender.events import Events, EventType
from tests.support.order_rules import Interaction


def to_events(interactions):
    """Return a batch of the non-empty list `interactions`."""
    user_ids, item_ids, times, type_names, *details = zip(*interactions, strict=True)
    event_types = np.array([EventType[name.upper()] for name in type_names])
    events = Events.from_lines(user_ids, item_ids, np.array(times), event_types)
    for name, column in zip(Interaction._fields[-len(details) :], details, strict=True):
        events.lines[name] = np.array(column, events.lines.dtype[name])
    return events


def to_interactions(events):
    """Return a list of the lines of `events`, with `lead_ms` set to 0."""
    return [
        Interaction(
            user_id=events.user_ids[line["user"]],
            item_id=events.item_ids[line["item"]],
            time=int(line["time"]),
            event_type=EventType(line["event_type"]).name.lower(),
            order_hash=int(line["order_hash"]),
            quantity=float(str(line["quantity"])),  # the shortest decimal that gives this float32
            value=float(line["value"]),
        )
        for line in events.lines
    ]
