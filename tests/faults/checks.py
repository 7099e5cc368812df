"""The invariants that the store and the output topics must satisfy after the last fault."""

import asyncio
import json

import pytest

from recommender import Settings
from recommender.events import SECOND, hash_order_id
from store.core.store import open_store
from store.embedded.server import attach_or_start_redis
from store.tables.interactions import read_interactions
from store.tables.rows import inspect_user
from tests.support.commands import run_freshrec, wait_until, write_json_lines
from tests.support.interaction_lines import to_interactions
from tests.support.order_rules import Interaction, resolve_interactions
from tests.support.reference import Reference

_CONVERGENCE_TIMEOUT = 120  # seconds


def check_outcome(cluster, load, subscriber, ranker, work_directory):
    """Compare `cluster` and `subscriber` with the reference and with a fault-free run of the same `load`.

    `ranker` is the workers' setting. Return the number of users compared.
    """
    user_ids = {event["user_id"] for event in load.events["purchases"]}
    expected_interactions, reference = _compute_expected_state(load.events)
    active_user_ids = {interaction.user_id for interaction in expected_interactions}
    paper_lists = {user_id: reference.build_list(user_id) for user_id in active_user_ids if ranker == "paper"}
    allowed_items = {user_id: set(reference.get_allowed_items(user_id)) for user_id in active_user_ids}
    fault_free_interactions, fault_free_rows = _run_without_faults(load.events, user_ids, work_directory)
    assert fault_free_interactions == expected_interactions

    def check_lists(received_lists):
        assert received_lists.keys() == user_ids
        for user_id, (_, item_ids) in received_lists.items():
            if user_id not in active_user_ids:
                assert item_ids is None, f"erased user {user_id} has a list"
                continue
            assert len(set(item_ids or ())) == reference.settings.top, f"the list of {user_id} is incomplete"
            # An allowed item is launched or has a remaining sale, and is not owned, returned or withdrawn.
            assert set(item_ids) - allowed_items[user_id] == set(), f"the list of {user_id} is outdated"
            if ranker == "paper":
                assert item_ids == paper_lists[user_id], f"the list of {user_id} differs from the reference"

    def check_convergence():
        status = cluster.get_status()
        assert status["lag"] == 0
        assert status["problems"] == []
        assert status["sizes"]["pending"] == 0
        assert status["records"] == {
            "accepted": load.sent_count - len(load.invalid_record_locations),
            "filtered": 0,
            "rejected": len(load.invalid_record_locations),
        }
        # The copies are snapshots, because the subscriber's thread is still writing.
        check_lists(dict(subscriber.highest_version_lists))
        check_lists(dict(subscriber.last_received_lists))
        interactions, rows = asyncio.run(_read_store(cluster.redis_url, cluster.prefix, user_ids))
        assert interactions == expected_interactions
        assert rows == fault_free_rows
        return rows

    for user_id, row in wait_until(check_convergence, _CONVERGENCE_TIMEOUT).items():
        assert (row is not None) == (user_id in active_user_ids)
        if row:
            assert row["ratings"] == reference.get_ratings(user_id)
            assert row["norm"] == pytest.approx(reference.compute_norm(user_id))

    rejections = [json.loads(record.value()) for record in cluster.read_records("rejected")]
    rejected_locations = {
        (rejection["topic"], rejection["partition"], rejection["offset"]) for rejection in rejections
    }
    assert rejected_locations == load.invalid_record_locations
    assert subscriber.version_conflicts == []
    return len(user_ids)


def _compute_expected_state(events):
    """Return the set of interactions that must be stored after `events`, and their `Reference`."""
    interactions = []
    erasures = []
    for event in events["purchases"]:
        if event.get("type") == "erase":
            erasures.append((event["user_id"], event["timestamp"]))
        else:
            interactions += _split_into_interactions(event)
    outcome = resolve_interactions(interactions, erasures)

    availability = _get_latest_values(events["items"], "available")
    launch_times = _get_latest_values(events["items"], "launched_at")
    reference = Reference(
        Settings(ranker="paper"),
        outcome.sales,
        {item_id: time / SECOND for item_id, time in launch_times.items()},
        as_of=max(line.time for line in interactions if line.event_type == "purchase") / SECOND,
        withdrawn={item_id for item_id, is_available in availability.items() if not is_available},
        returned=outcome.returned,
    )
    return outcome.stored, reference


def _split_into_interactions(event):
    """Return an `Interaction` for each item of `event`, or one for its whole order."""
    item_ids = event.get("item_ids") or [event.get("item_id", "")]
    return [
        Interaction(
            user_id=event["user_id"],
            item_id=item_id,
            time=event["timestamp"],
            event_type=event.get("type", "purchase"),
            order_hash=hash_order_id(event["order_id"]) if "order_id" in event else 0,
            quantity=event.get("quantity", 0),
            value=event.get("value", 0) / len(item_ids),
        )
        for item_id in item_ids
    ]


def _get_latest_values(item_events, field):
    """Return each item's latest value of `field`. Among equal timestamps, the greatest value wins."""
    changes = [
        (event["timestamp"], event[field], event["item_id"]) for event in item_events if field in event
    ]
    return {item_id: value for _, value, item_id in sorted(changes)}


def _run_without_faults(events, user_ids, work_directory):
    """Pass `events` to `freshrec run`, and return the contents of its store as `_read_store` does."""
    purchases_path = write_json_lines(work_directory / "purchases.jsonl", events["purchases"])
    items_path = write_json_lines(work_directory / "items.jsonl", events["items"])
    data_directory = work_directory / "fault-free"
    run_freshrec(
        "run", purchases_path, "--items", items_path, "--ranker", "paper", "--data-dir", data_directory
    )
    with attach_or_start_redis(data_directory) as url:
        return asyncio.run(_read_store(url, "freshrec", user_ids))


async def _read_store(url, prefix, user_ids):
    """Return the stored interactions, and the ratings and norm (or None) of each of `user_ids`."""
    async with open_store(url, prefix, create=False) as store:
        interactions = {line async for events in read_interactions(store) for line in to_interactions(events)}
        rows = {}
        for user_id in user_ids:
            user_state = await inspect_user(store, user_id)
            rows[user_id] = user_state and {"ratings": user_state["ratings"], "norm": user_state["norm"]}
    return interactions, rows
