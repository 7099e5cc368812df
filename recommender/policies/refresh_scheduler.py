"""Select the users whose lists are refreshed next.

In order of priority:

1. Touched users: their own interactions changed.
2. Affected users: their row or a neighbour's row changed, or their list names a withdrawn item.
3. The full scan: all other stale users, with a separate cursor for those touched recently.

A list is stale if it was ranked at an earlier revision of the index.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from recommender.events import HOUR, MIN_TIME
from recommender.index.index import Index
from recommender.index.interactions import Interactions, count_interactions
from recommender.native.arrays import Array, ensure_capacity
from recommender.native.jit import jit_inline, kernel
from recommender.structures.user_queue import UserQueue

_MAX_USERS_PER_SCAN_STEP = 16_384
_ACTIVE_HOURS = 7 * 24  # A user who was touched within this period is active.
_FULL_SCAN_SHARE_DIVISOR = 4  # A quarter of the scan limit is reserved for the full scan.
_NO_REVISION = -1

_USER_STATE = np.dtype(
    [
        ("is_owned", "?"),
        ("ranked_revision", "i8"),  # the index revision at which the user was last selected for ranking
        ("last_touched_hour", "i4"),  # stream time, in hours
    ]
)
_NEW_USER_STATE = np.array((False, _NO_REVISION, 0), _USER_STATE)


class _ScanInputs(NamedTuple):
    """The state from which the scan kernel decides whether a user's list needs a refresh."""

    revision: int
    user_states: Array  # by user: _USER_STATE
    row_revisions: Array  # by user: the revision at which their row last changed
    interactions: Interactions
    neighbours: Array  # by user: the stored neighbours
    listed_items: Array  # by user: the published list
    items: Array  # by item: the index's item records


class _ScanCursor:
    """Cycles through the users one window at a time, and so reaches the least recently visited first."""

    def __init__(self, *, only_affected: bool = False) -> None:
        self._only_affected = only_affected
        self._next_user = 0
        self.remaining_count = 0  # users still to visit in this cycle
        self.visit_count = 0  # users visited in all cycles

    def pop_stale_users(self, inputs: _ScanInputs, limit: int, min_touched_hour: int = MIN_TIME) -> Array:
        """Return up to `limit` stale users touched at `min_touched_hour` or later, marked as ranked."""
        stale_users = np.empty(limit, np.int64)
        if self.remaining_count <= 0:
            return stale_users[:0]
        start = self._next_user % len(inputs.user_states)
        stale_count, self._next_user = _scan_stale_users(
            inputs, start, self._only_affected, min_touched_hour, stale_users
        )
        self.remaining_count -= self._next_user - start
        self.visit_count += self._next_user - start
        return stale_users[:stale_count]


class RefreshScheduler:
    """Produces batches of owned users to rank."""

    def __init__(self, index: Index) -> None:
        self._index = index
        self._user_states: Array = np.zeros(0, _USER_STATE)
        self._row_revisions: Array = np.zeros(0, np.int64)
        self.user_count = 0
        self._revision = _NO_REVISION  # the index revision at which the scans last restarted
        self._touched_users = UserQueue()
        self._affected_cursor = _ScanCursor(only_affected=True)
        self._active_cursor = _ScanCursor()
        self._full_cursor = _ScanCursor()

    @property
    def has_due_users(self) -> bool:
        """Whether touched users are queued or a scan is due."""
        return (
            bool(self._touched_users)
            or self._full_cursor.remaining_count > 0
            or self._revision != self._index.revision
        )

    @property
    def full_scan_visit_count(self) -> int:
        """The full scan's visits so far. Any `user_count` consecutive visits reach every user."""
        return self._full_cursor.visit_count

    def add_users(self, is_owned: Array) -> None:
        """Register the index's next `len(is_owned)` users, whose lists are initially stale."""
        first_new_user = self.user_count
        self.user_count += len(is_owned)
        self._user_states = ensure_capacity(self._user_states, self.user_count, _NEW_USER_STATE)
        self._row_revisions = ensure_capacity(self._row_revisions, self.user_count, _NO_REVISION)
        self._user_states["is_owned"][first_new_user : self.user_count] = is_owned
        self._restart_scans()

    def record_changes(self, touched_users: Array, changed_rows: Array) -> None:
        """Queue `touched_users`, who must be owned, and record `changed_rows`, which may be of any shard."""
        self._touched_users.add_users(touched_users)
        self._user_states["last_touched_hour"][touched_users] = max(self._index.stream_time, 0) // HOUR
        self._row_revisions[changed_rows] = self._index.revision
        if self._revision != self._index.revision:
            self._restart_scans()

    def pop_batch(
        self,
        listed_items: Array,
        neighbours: Array,
        touched_limit: int,
        compute_scan_limit: Callable[[int], int],
    ) -> tuple[Array, Array]:
        """Return the next users to rank, and a mask of those whom only the full scan selected.

        The batch has up to `touched_limit` touched users, and `compute_scan_limit(their count)` others.
        All are marked as ranked, so the caller must rank them. `listed_items` and `neighbours` are what was
        last published and stored, by user.
        """
        touched_users = self._touched_users.pop_users(touched_limit)
        self._user_states["ranked_revision"][touched_users] = self._revision
        index_arrays = self._index.arrays
        inputs = _ScanInputs(
            revision=self._revision,
            user_states=self._user_states[: self.user_count],
            row_revisions=self._row_revisions,
            interactions=index_arrays.interactions,
            neighbours=neighbours,
            listed_items=listed_items,
            items=index_arrays.items,
        )
        scan_limit = compute_scan_limit(len(touched_users))
        affected_limit = scan_limit - scan_limit // _FULL_SCAN_SHARE_DIVISOR
        affected_users = self._affected_cursor.pop_stale_users(inputs, affected_limit)

        full_scan_limit = scan_limit - len(affected_users)
        min_active_hour = self._index.stream_time // HOUR - _ACTIVE_HOURS
        active_users = self._active_cursor.pop_stale_users(inputs, full_scan_limit // 2, min_active_hour)
        other_users = self._full_cursor.pop_stale_users(inputs, full_scan_limit - len(active_users))

        users = np.concatenate([touched_users, affected_users, active_users, other_users])
        is_from_full_scan = np.arange(len(users)) >= len(touched_users) + len(affected_users)
        return users, is_from_full_scan

    def find_stale_users(self, is_deferred: Array) -> tuple[Array, int]:
        """Return the owned users with stale or deferred lists, and the number of owned users with lists."""
        states = self._user_states[: self.user_count]
        has_list = states["is_owned"] & self._index.has_interactions(slice(self.user_count))
        is_stale = has_list & ((states["ranked_revision"] < self._index.revision) | is_deferred)
        return np.flatnonzero(is_stale), int(has_list.sum())

    def mark_stale(self, users: Array) -> None:
        """Have the scans select `users` again."""
        self._user_states["ranked_revision"][users] = _NO_REVISION
        self._restart_scans()

    def mark_affected(self, users: Array) -> None:
        """Have the scans select `users` again, as affected users."""
        self._row_revisions[users] = np.maximum(self._row_revisions[users], _NO_REVISION + 1)
        self.mark_stale(users)

    def _restart_scans(self) -> None:
        """Start a new cycle of each cursor from its current user."""
        self._revision = self._index.revision
        for cursor in (self._affected_cursor, self._active_cursor, self._full_cursor):
            cursor.remaining_count = self.user_count


class ScanProgress:
    """Tracks the latest log position whose effects have reached the ranking of every user of `scheduler`."""

    def __init__(self, scheduler: RefreshScheduler) -> None:
        self._scheduler = scheduler
        self.scanned_position = 0
        # The cycle in progress covers `_cycle_position`, and ends at this count of full scan visits.
        self._cycle_position = 0
        self._cycle_end_count = 0

    def record_batch(self, position: int) -> None:
        """Record that a batch was ranked, which the scheduler selected at log `position`."""
        scheduler = self._scheduler
        if not scheduler.has_due_users:
            self.scanned_position = position
        elif scheduler.full_scan_visit_count >= self._cycle_end_count:
            self.scanned_position = self._cycle_position
        else:
            return
        self._cycle_position = position
        self._cycle_end_count = scheduler.full_scan_visit_count + scheduler.user_count


@kernel
def _scan_stale_users(
    inputs: _ScanInputs, start: int, only_affected: bool, min_touched_hour: int, stale_users: Array
) -> tuple[int, int]:
    """Fill `stale_users` from user `start` on, and mark them as ranked.

    Return their number, and the first user that was not visited.
    """
    stale_count = 0
    user = start
    while stale_count < len(stale_users) and user < min(
        start + _MAX_USERS_PER_SCAN_STEP, len(inputs.user_states)
    ):
        state = inputs.user_states[user]
        is_stale = (
            state.is_owned
            and state.ranked_revision < inputs.revision
            and count_interactions(inputs.interactions, user) > 0
        )
        if (
            is_stale
            and state.last_touched_hour >= min_touched_hour
            and (not only_affected or _is_affected(inputs, user))
        ):
            state.ranked_revision = inputs.revision
            stale_users[stale_count] = user
            stale_count += 1
        user += 1
    return stale_count, user


@jit_inline
def _is_affected(inputs: _ScanInputs, user: int) -> bool:
    """Return whether the row of `user` or of a neighbour changed, or a listed item became ineligible."""
    ranked_revision = inputs.user_states[user].ranked_revision
    is_affected = inputs.row_revisions[user] > ranked_revision
    for neighbour in inputs.neighbours[user]:
        is_affected |= neighbour >= 0 and inputs.row_revisions[neighbour] > ranked_revision
    for item in inputs.listed_items[user]:
        is_affected |= item >= 0 and not inputs.items[item].eligible
    return bool(is_affected)
