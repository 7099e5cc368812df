"""A stable merge sort for kernels, for record arrays that have a sorted prefix and an unsorted tail."""

from collections.abc import Callable
from typing import Any

from recommender.native.arrays import Array, Record
from recommender.native.jit import int64, jit_function, jit_inline

_INSERTION_SORT_LENGTH = 8


def create_merge_sort(
    is_after: Callable[[Record, Record, Any], bool],
) -> Callable[[Array, int, Array, Any], int]:
    """Return a compiled `sort_records(records, sorted_count, scratch, context)`.

    It sorts `records` in place by `is_after(left, right, context)`, and returns the length of the prefix that
    did not move. The first `sorted_count` records must already be sorted, and `scratch` must be able to hold
    the others.
    """

    @jit_inline
    def sort_by_insertion(records: Array, start: int, end: int, scratch: Array, context: Any) -> None:
        for index in range(start + 1, end):
            if is_after(records[index - 1], records[index], context):
                scratch[0] = records[index]
                target_index = index
                while target_index > start and is_after(records[target_index - 1], scratch[0], context):
                    records[target_index] = records[target_index - 1]
                    target_index -= 1
                records[target_index] = scratch[0]

    @jit_inline
    def merge_runs(records: Array, start: int, middle: int, end: int, scratch: Array, context: Any) -> int:
        """Merge two adjacent runs backwards, only where they overlap. Return the first index that changed."""
        left_end = middle
        right_count = 0
        while start < middle < end - right_count and is_after(
            records[middle - 1], records[middle + right_count], context
        ):
            scratch[right_count] = records[middle + right_count]
            right_count += 1
        while right_count > 0 and left_end > start:
            is_left_after = is_after(records[left_end - 1], scratch[right_count - 1], context)
            records[left_end + right_count - 1] = (
                records[left_end - 1] if is_left_after else scratch[right_count - 1]
            )
            # Branchless: exactly one of the two runs shrinks.
            left_end = left_end - is_left_after
            right_count = right_count - 1 + is_left_after
        for index in range(right_count):
            records[start + index] = scratch[index]
        return left_end

    @jit_function
    def sort_records(records: Array, sorted_count: int, scratch: Array, context: Any) -> int:
        end = len(records)
        run_length = _INSERTION_SORT_LENGTH
        for start in range(sorted_count, end, run_length):
            sort_by_insertion(records, start, min(start + run_length, end), scratch, context)
        while run_length < end - sorted_count:
            for start in range(sorted_count, end - run_length, 2 * run_length):
                merge_runs(
                    records, start, start + run_length, min(start + 2 * run_length, end), scratch, context
                )
            run_length *= 2
        return merge_runs(records, int64(0), sorted_count, end, scratch, context)

    return sort_records
