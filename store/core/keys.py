"""The names of the store's Redis keys. docs/architecture.md gives the format of each value."""

from typing import NamedTuple

FORMAT_VERSION = 2
PREVIOUS_FORMAT_VERSION = 1  # release 0.1.0's, which can be read and migrated


class Keys(NamedTuple):
    """The full name of each key. Field names are stored names, and are also locals in every Lua script."""

    meta: str  # format, store id, stream time, shared settings, log positions and counters
    log: str  # the event log, a Redis stream
    offsets: str  # partition name -> next offset to read
    topic_marks: str  # partition name -> id of the topic that the offset refers to
    arrival_clocks: str  # partition name -> state from which its undated events get their times
    missing: str  # offset ranges that Kafka deleted before they were read
    catch_up: str  # partition name -> offset that recovery must reach
    lagging: str  # lagging partition's name -> time of its latest purchase, with an expiry
    readers: str  # log reader's name -> position, with an expiry
    given_settings: str  # worker name -> the shared settings that it was started with
    owners: str  # shard -> epoch of its lease
    positions: str  # epoch -> log position up to which its shards are saved
    leases: str  # epoch of each valid lease -> worker name
    facts: str  # user id -> packed interactions
    erased: str  # keyed hash of a user id -> erasure time
    items: str  # item id -> catalogue entry
    item_ids: str  # stored item index -> item id, a Redis list
    item_numbers: str  # item id -> stored item index
    weights: str  # the blend ranker's weights, a Redis string
    rows: str  # user id -> packed ratings
    norms: str  # user id -> norm of the row
    neighbours: str  # user id -> neighbour ids and similarities
    lists: str  # user id -> latest list message
    pending: str  # user id -> version of a list whose delivery is unconfirmed
    notified: str  # user id -> notification history
    outbox: str  # user id -> notification whose delivery is unconfirmed
    notification_counts: str  # "total" or "item:ID" -> notifications by hour, for the caps
    candidates: str  # epoch -> summary of the lease's undecided notification candidates
    layouts: str  # every partition count that the recommendations topic has had
    restoring: str  # store id of a restore in progress -> time of its latest chunk

    @classmethod
    def from_prefix(cls, prefix: str) -> Keys:
        """Return the keys `{prefix}:name`. The hash tag puts them in one cluster slot, as scripts require."""
        return cls(*(f"{{{prefix}}}:{name}" for name in cls._fields))
