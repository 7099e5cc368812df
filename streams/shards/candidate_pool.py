"""Collect notification candidates, and give what remains of the shared caps to the strongest of all workers.

The candidates of one event arrive over a whole scan of every worker. So each worker stores a histogram of its
candidates' strengths, with the log position that its scan has covered. An item is decided once every scan has
covered the item's first candidate. Its owner then ranks its own candidates against all histograms.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import batched
from typing import NamedTuple

from recommender.index.index import Index
from recommender.notification_settings import NotificationSettings
from recommender.policies.notification_caps import (
    CapName,
    HistogramBin,
    add_count,
    allocate_caps,
    compute_bucket,
    compute_caps,
    count_recent,
)
from store.core.leases import Lease
from store.tables.notification_caps import (
    CandidateSummary,
    SentCounts,
    read_other_summaries,
    read_sent_counts,
    try_reserve,
    write_summary,
)
from streams.common.metrics import Metrics
from streams.common.timing import PipelineTiming

_VALIDATIONS_PER_YIELD = 2000


class Candidate(NamedTuple):
    """An item that entered a user's list, and qualifies for a notification."""

    user: int
    item: int
    reason: int  # an index into NOTIFICATION_REASONS
    strength: float
    # The state when it was queued.
    queued_at: float  # in seconds of `time.monotonic`
    position: int  # the replica's log position
    scanned_position: int  # `ScanProgress.scanned_position`
    backfill_count: int  # the backfill detector's count


@dataclass
class _ItemGroup:
    """The undecided candidates of one item."""

    first_candidate: Candidate
    users: set[int] = field(default_factory=set)
    bucket_counts: Counter[int] = field(default_factory=Counter)


class CandidatePool:
    """The undecided candidates of one lease, at most one for each user."""

    def __init__(
        self,
        lease: Lease,
        index: Index,
        settings: NotificationSettings,
        timing: PipelineTiming,
        metrics: Metrics,
        is_valid: Callable[[Candidate], bool],
    ) -> None:
        """`is_valid` returns whether a candidate may still be sent."""
        self._lease = lease
        self._index = index
        self._settings = settings
        self._timing = timing
        self._metrics = metrics
        self._is_valid = is_valid
        self._candidates: dict[int, Candidate] = {}  # by user
        self._groups: dict[int, _ItemGroup] = {}  # by item
        self._stored_summary: CandidateSummary | None = None

    def __len__(self) -> int:
        return len(self._candidates)

    def add_candidate(self, candidate: Candidate) -> None:
        """Add `candidate`, unless its user has a valid one that is at least as strong."""
        if previous := self._candidates.get(candidate.user):
            if previous.strength >= candidate.strength and self._is_valid(previous):
                return
            self._remove_candidate(previous)
        self._candidates[candidate.user] = candidate
        if candidate.item not in self._groups:
            self._groups[candidate.item] = _ItemGroup(candidate)
        group = self._groups[candidate.item]
        group.users.add(candidate.user)
        group.bucket_counts[compute_bucket(candidate.strength)] += 1

    def clear(self) -> None:
        """Discard all candidates."""
        self._candidates.clear()
        self._groups.clear()

    async def store_summary(self, scanned_position: int) -> None:
        """Store the histogram and `scanned_position` for the other workers, if either has changed."""
        summary = CandidateSummary(scanned_position, self._build_histogram())
        if summary != self._stored_summary:
            await write_summary(self._lease, summary)
            self._stored_summary = summary

    async def pop_granted_candidates(self, scanned_position: int, now: int) -> list[Candidate]:
        """Decide the items whose collection has ended, and return the candidates within the caps, best first.

        They are charged to the caps at `now`, in Unix milliseconds. The others are counted as withheld.
        """
        if not self._find_due_items(scanned_position):
            return []
        version, summaries = await read_other_summaries(self._lease)
        min_position = min([scanned_position, *(summary.scanned_position for summary in summaries)])
        candidates = await self._pop_valid_candidates(self._find_due_items(min_position))
        if not candidates:
            return []
        own_summary = CandidateSummary(scanned_position, self._build_histogram())
        # A failed attempt means that another worker has succeeded, so the retries are few.
        while (granted := await self._try_grant(candidates, own_summary, summaries, version, now)) is None:
            version, summaries = await read_other_summaries(self._lease)
        self._stored_summary = own_summary
        return sorted(granted, key=lambda candidate: candidate.strength, reverse=True)

    async def _try_grant(
        self,
        candidates: list[Candidate],
        own_summary: CandidateSummary,
        other_summaries: list[CandidateSummary],
        version: int,
        now: int,
    ) -> list[Candidate] | None:
        """Reserve and return the `candidates` within the caps, or return None if `version` is outdated."""
        index = self._index
        item_ids = index.items.ids[[candidate.item for candidate in candidates]].tolist()
        competitors = [entry for summary in (own_summary, *other_summaries) for entry in summary.histogram]
        distinct_item_ids = list({*item_ids, *(entry.item_id for entry in competitors)})
        sent = await read_sent_counts(self._lease.store, distinct_item_ids)
        caps = compute_caps(self._settings, int(index.has_interactions(slice(len(index.users))).sum()))
        withholding_caps = allocate_caps(
            [(item_id, candidate.strength) for item_id, candidate in zip(item_ids, candidates, strict=True)],
            competitors,
            {
                item_id: caps.item_cap - count_recent(counts, now)
                for item_id, counts in sent.by_item_id.items()
            },
            caps.total_cap - count_recent(sent.total, now),
        )

        granted = []
        granted_counts: Counter[str] = Counter()
        withheld_counts: Counter[CapName] = Counter()
        for candidate, item_id, cap_name in zip(candidates, item_ids, withholding_caps, strict=True):
            if cap_name:
                withheld_counts[cap_name] += 1
            else:
                granted.append(candidate)
                granted_counts[item_id] += 1
        item_counts = {
            item_id: add_count(sent.by_item_id[item_id], count, now)
            for item_id, count in granted_counts.items()
        }
        new_counts = SentCounts(add_count(sent.total, len(granted), now), item_counts)
        if not await try_reserve(self._lease, version, new_counts, withheld_counts, own_summary):
            return None
        self._metrics.withheld_counts.update(withheld_counts)
        return granted

    def _find_due_items(self, scanned_position: int) -> list[int]:
        """Return the items whose first candidate is covered by `scanned_position`, or has timed out."""
        expired_at = time.monotonic() - self._timing.notification_collection_timeout
        return [
            item
            for item, group in self._groups.items()
            if group.first_candidate.position <= scanned_position
            or group.first_candidate.queued_at <= expired_at
        ]

    async def _pop_valid_candidates(self, items: list[int]) -> list[Candidate]:
        """Remove the candidates of `items`, and return the valid ones."""
        candidates = [self._candidates.pop(user) for item in items for user in self._groups.pop(item).users]
        valid_candidates: list[Candidate] = []
        for chunk in batched(candidates, _VALIDATIONS_PER_YIELD, strict=False):
            valid_candidates += filter(self._is_valid, chunk)
            await asyncio.sleep(0)
        return valid_candidates

    def _remove_candidate(self, candidate: Candidate) -> None:
        del self._candidates[candidate.user]
        group = self._groups[candidate.item]
        group.users.remove(candidate.user)
        group.bucket_counts[compute_bucket(candidate.strength)] -= 1
        if not group.users:
            del self._groups[candidate.item]

    def _build_histogram(self) -> list[HistogramBin]:
        item_ids = self._index.items.ids
        return [
            HistogramBin(item_ids[item], bucket, count)
            for item, group in self._groups.items()
            for bucket, count in group.bucket_counts.items()
            if count
        ]
