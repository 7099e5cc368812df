"""After any mix of orders, refunds, cancellations and erasures, the engine equals the reference."""

import random

import numpy as np
import pytest

from recommender import Settings
from recommender.api.factory import create_ranker
from recommender.events import DAY, SECOND, Erasure, Events
from recommender.index.index import Index
from recommender.index.interactions import HASH_BITS
from recommender.ranking.result import to_unpadded_lists
from store.tables.encoding import decode_interactions, encode_interactions
from tests.support.interaction_lines import to_events, to_interactions
from tests.support.order_rules import Interaction, resolve_interactions
from tests.support.reference import Reference

T0_MS = 1_700_000_000_000
STREAM_TIME = T0_MS + 41 * DAY
USER_IDS = ["ann", "bob", "cy", "di"]
ITEM_IDS = ["mug", "tea", "pot", "jam", "tin"]
# Each time has one lead. Several times share a second, so that truncated copies are common.
LEADS_BY_TIME = {
    T0_MS + days * DAY + offset_ms: lead_ms
    for days in (0, 40)
    for offset_ms, lead_ms in ((0, 0), (250, 0), (700, 0), (1000, 0), (5000, 4500))
}
ORDER_HASHES = [1, 2, 2**63, 2**64 - 1]


def generate_interaction(rng, user_ids, item_ids, times):
    event_type = rng.choices(["purchase", "refund", "cancellation"], [6, 4, 1])[0]
    time = rng.choice(times)
    line = Interaction(
        rng.choice(user_ids), rng.choice(item_ids), time, event_type, lead_ms=LEADS_BY_TIME[time]
    )
    if rng.random() < 0.25:
        return line
    if event_type != "purchase" and rng.random() < 0.15:
        return line._replace(item_id="", order_hash=rng.choice(ORDER_HASHES))
    return line._replace(
        order_hash=rng.choice([0, rng.choice(ORDER_HASHES)]),
        quantity=rng.choice([0, 0.1, 0.2, 0.3, 1, 1, 1, 2, 2, 12]),
        value=rng.choice([0, 0, 9.5, -9.5]),
    )


def read_stored_events(index):
    """Return the interactions of `index`, after a round trip through the store's encoding."""
    users = np.arange(len(index.users))
    items = np.arange(len(index.items))
    lines = decode_interactions(encode_interactions(*index.get_interactions(users), items))
    return Events(index.users.ids[users].tolist(), index.items.ids[items].tolist(), lines)


def assert_index_matches(index, outcome):
    assert sorted(to_interactions(read_stored_events(index))) == sorted(outcome.stored)
    sales = [
        (index.users.ids[user], index.items.ids[item], (sort_key >> HASH_BITS) / SECOND)
        for user in range(len(index.users))
        for sort_key, item in index.arrays.interactions.sales.get_list(user).tolist()
    ]
    assert sorted(sales) == sorted(outcome.sales)
    returned = {
        (index.users.ids[user], index.items.ids[item])
        for user in range(len(index.users))
        for item in range(len(index.items))
        if index.has_returned_item(user, item)
    }
    assert returned == outcome.returned


def assert_lists_match(index, ranker, outcome):
    reference = Reference(index.settings, outcome.sales, {}, STREAM_TIME / SECOND, returned=outcome.returned)
    users = index.users.get_indexes(USER_IDS)
    ranking = ranker.rank(users)
    (lists,) = to_unpadded_lists(ranking.items, index.items.ids[ranking.items])
    for user, user_id, item_ids in zip(users, USER_IDS, lists, strict=True):
        # The lists are longer than the catalogue, so each has every allowed item.
        assert sorted(item_ids) == reference.get_allowed_items(user_id)
        if index.settings.ranker == "paper":
            assert item_ids == reference.build_list(user_id)
        if user >= 0:
            assert index.compute_norms(user) == pytest.approx(reference.compute_norm(user_id))


@pytest.mark.parametrize("repeats", [False, True])
@pytest.mark.parametrize("ranker_name", ["paper", "blend"])
def test_index_matches_reference_after_any_events(ranker_name, repeats):
    """Events arrive in random batches, among replays, expiry and reloads from the stored form."""
    settings = Settings(ranker=ranker_name, repeats=repeats)
    for seed in range(60):
        rng = random.Random(f"{ranker_name}-{repeats}-{seed}")
        domains = [
            rng.sample(values, rng.randint(1, len(values)))
            for values in (USER_IDS, ITEM_IDS, list(LEADS_BY_TIME))
        ]
        index = Index(settings)
        ranker = create_ranker(index)
        interactions = []
        erasures = []
        retention_cutoff = 0
        for _ in range(16):
            action = rng.choices(["add", "replay", "erase", "expire", "reload"], [12, 2, 1, 0.3, 1])[0]
            if action == "add" or not interactions:
                batch = [generate_interaction(rng, *domains) for _ in range(rng.choice([1, 1, 3, 12]))]
                interactions += batch
                index.add_events(to_events(batch))
            elif action == "replay":
                index.add_events(to_events(rng.choices(interactions, k=10)))
            elif action == "erase":
                erasures.append(Erasure(rng.choice(USER_IDS), rng.choice(list(LEADS_BY_TIME))))
                index.add_events(Events(erasures=erasures[-1:]))
            elif action == "expire":
                retention_cutoff = max(retention_cutoff, rng.choice(list(LEADS_BY_TIME)))
                index.expire_interactions(retention_cutoff)
            else:
                stored_events = read_stored_events(index)
                index = Index(settings)
                ranker = create_ranker(index)
                index.expire_interactions(retention_cutoff)
                index.add_events(stored_events)
                index.add_events(Events(erasures=erasures))
            index.set_stream_time(STREAM_TIME)

            retained_interactions = [line for line in interactions if line.time > retention_cutoff]
            outcome = resolve_interactions(retained_interactions, erasures)
            assert_index_matches(index, outcome)
            assert_lists_match(index, ranker, outcome)
