"""Times for events without a timestamp, which keep the order of their partition.

The times are a function of the partition's records alone, so reading it again gives the same events.
"""

from dataclasses import dataclass

from recommender.events import SECOND

# A record time that is further behind its predecessor's is not clock skew between producers: one of the two
# is wrong, and following the later one would misdate the whole partition.
_MAX_CLOCK_SKEW = 60 * SECOND


@dataclass(slots=True)
class ArrivalClock:
    """The state of one partition's times, in Unix milliseconds. It is stored with the partition's offset."""

    next_offset: int = 0  # The state includes the records before this offset.
    received_at: int = 0  # the arrival time of the last event
    follows_erasure: bool = False
    min_interaction_time: int = 0
    sequence: int = 0  # the number of item changes at `received_at`
    max_dated_time: int = 0  # of the dated events, whose producer's clock may be ahead of the next record's

    def receive_event(self, record_time: int, *, is_erasure: bool = False) -> int:
        """Return the arrival time of an interaction or erasure whose record has `record_time`.

        It is never before that of an earlier event, and an interaction's is after every earlier erasure's.
        """
        if record_time < self.received_at - _MAX_CLOCK_SKEW:
            self.received_at = 0
            self.min_interaction_time = 0
        elif self.follows_erasure and not is_erasure:
            self.received_at += 1
        self.received_at = max(self.received_at, record_time)
        if self.received_at < self.max_dated_time <= record_time + _MAX_CLOCK_SKEW:
            self.received_at = self.max_dated_time
        self.follows_erasure = is_erasure
        return self.received_at

    def date_interaction(self, *, is_reversal: bool) -> int:
        """Return the time of the undated interaction that was just received.

        At one time, purchases precede refunds and cancellations, so the next event after one of those is
        dated a millisecond later.
        """
        time = max(self.received_at, self.min_interaction_time)
        if is_reversal and time % SECOND == 0:  # A whole second would be taken for a truncated copy.
            time += 1
        self.min_interaction_time = time + is_reversal
        return time

    def receive_future_interaction(self, time: int, record_time: int) -> int:
        """Return how far `time`, which is after `record_time`, is ahead of the interaction's arrival.

        If clock skew explains that, later undated interactions are dated after `time`.
        """
        received_at = self.receive_event(record_time)
        if time <= record_time + _MAX_CLOCK_SKEW:
            self.min_interaction_time = max(self.min_interaction_time, time + 1)
        return max(time - received_at, 0)

    def date_item_change(self, record_time: int) -> tuple[int, int]:
        """Return a time and a sequence number that follow those of every earlier item change."""
        time = max(record_time, self.max_dated_time)
        if time > self.received_at:
            self.received_at = time
            self.sequence = 0
        self.sequence += 1
        return self.received_at, self.sequence
