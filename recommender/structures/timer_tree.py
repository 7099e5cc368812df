"""A due time for each integer key, such as the time at which a user or item must next be re-rated.

Keys are grouped into blocks, under an implicit binary tree whose root is node 1. Leaf `len(tree) // 2 + b`
holds the earliest due time in block `b`, and a parent holds the minimum of its children. Finding the due keys
therefore skips every block that has none.
"""

from typing import NamedTuple

import numpy as np

from recommender.events import MAX_TIME, MIN_TIME
from recommender.native.arrays import Array, ensure_capacity
from recommender.native.jit import int64, jit_inline

_KEYS_PER_BLOCK = 16
_MAX_KEYS_PER_POP = 512


class TimerTree(NamedTuple):
    """The timers' arrays. Times are Unix milliseconds."""

    due_times: Array  # by key; MAX_TIME if the key has no timer
    tree: Array
    due_keys: Array  # the output buffer of `pop_due_keys`

    @classmethod
    def empty(cls) -> TimerTree:
        """Return a tree with no keys."""
        return cls(
            np.zeros(0, np.int64), np.full(2, MAX_TIME, np.int64), np.zeros(_MAX_KEYS_PER_POP, np.int64)
        )

    def ensure_key_count(self, count: int) -> TimerTree:
        """Return a tree with at least `count` keys. New keys have no timer."""
        due_times = ensure_capacity(self.due_times, count, MAX_TIME)
        leaf_count = len(self.tree) // 2
        block_count = (count + _KEYS_PER_BLOCK - 1) // _KEYS_PER_BLOCK
        if block_count <= leaf_count:
            return self._replace(due_times=due_times)
        # Copy the leaves into a wider tree, and rebuild it level by level. A level starts at its own width.
        width = 1 << (block_count - 1).bit_length()
        tree = np.full(2 * width, MAX_TIME, np.int64)
        tree[width : width + leaf_count] = self.tree[leaf_count:]
        while width > 1:
            tree[width // 2 : width] = tree[width : 2 * width].reshape(-1, 2).min(axis=1)
            width //= 2
        return self._replace(due_times=due_times, tree=tree)


@jit_inline
def set_due_by(timers: TimerTree, key: int, time: int) -> None:
    """Make `key` due at `time`, unless it is already due earlier."""
    due_times, tree, _ = timers
    due_times[key] = min(due_times[key], time)
    node = len(tree) // 2 + key // _KEYS_PER_BLOCK
    while node > 0 and tree[node] > time:
        tree[node] = time
        node //= 2


@jit_inline
def set_due_now(timers: TimerTree, key: int) -> None:
    """Make `key` due at every stream time."""
    set_due_by(timers, key, int64(MIN_TIME))


@jit_inline
def has_due_keys(timers: TimerTree, stream_time: int) -> bool:
    """Return True if any key is due at or before `stream_time`."""
    return bool(timers.tree[1] <= stream_time)


@jit_inline
def pop_due_keys(timers: TimerTree, stream_time: int) -> int:
    """Move the lowest keys due by `stream_time` to `timers.due_keys`, and return their count.

    Their timers are cleared. The buffer is bounded, so repeat the call while `has_due_keys` is True.
    """
    due_times, tree, due_keys = timers
    count = 0
    node = 1
    leaf_count = len(tree) // 2
    while tree[node] <= stream_time and count + _KEYS_PER_BLOCK <= len(due_keys):
        while node < leaf_count:  # Descend to the leftmost due leaf.
            node = 2 * node + (tree[2 * node] > stream_time)
        block = node - leaf_count
        earliest_time = MAX_TIME
        for key in range(block * _KEYS_PER_BLOCK, min((block + 1) * _KEYS_PER_BLOCK, len(due_times))):
            # Branchless: every key is written, and `count` advances only past a due one.
            is_due = due_times[key] <= stream_time
            remaining_time = MAX_TIME if is_due else due_times[key]
            due_keys[count] = key
            due_times[key] = remaining_time
            count += is_due
            earliest_time = min(earliest_time, due_times[key])
        tree[node] = earliest_time
        while node > 1 and tree[node] > stream_time:  # Ascend to the nearest ancestor that is still due.
            node //= 2
            tree[node] = min(tree[2 * node], tree[2 * node + 1])
    while node > 1:
        node //= 2
        tree[node] = min(tree[2 * node], tree[2 * node + 1])
    return count
