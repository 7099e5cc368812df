"""After any sequence of events, the incremental engine equals the dense reference implementation."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from benchmarks.logs import generate_log
from recommender import Recommender, Settings
from recommender.api.factory import create_ranker
from recommender.events import SECOND, Erasure, Events, ItemChange
from recommender.index.index import Index
from recommender.ranking.result import to_unpadded_lists
from tests.support.engines import add_rows, assert_scores_match, get_neighbour_scores, make_events
from tests.support.order_rules import Interaction, resolve_interactions
from tests.support.pipeline_harness import DAY, T0
from tests.support.reference import Reference

pytestmark = pytest.mark.parametrize("similarity", ["cosine", "pearson"])

USER_IDS = ["7", "007", "10", "ann", "anna", "Zoë", "é", "u1"]
ITEM_IDS = ["a", "b", "ab", "B", "9", "10", "ß", "z", "y"]
GROUP_SETTINGS = [
    {},
    {
        "purchase_boundaries": [10],
        "launch_boundaries": [5, 20, 45],
        "table": [[1, 2.5], [0.125, 3], [2, 2], [9, 4]],
    },
    {"purchase_boundaries": [], "launch_boundaries": [15], "table": [[2], [1]]},
]

user_strategy = st.sampled_from(USER_IDS)
item_strategy = st.sampled_from(ITEM_IDS)
# Multiples of five days fall exactly on group boundaries, and make ties common.
time_strategy = st.builds(
    lambda step, offset: T0 + step * 5 * DAY + offset, st.integers(0, 20), st.sampled_from([0, 0, 1])
)
rows_strategy = st.lists(st.tuples(user_strategy, item_strategy, time_strategy), min_size=1, max_size=14)
rng_strategy = st.randoms(use_true_random=True)
settings_strategy = st.builds(
    lambda group_settings, **other_settings: Settings(**group_settings, **other_settings),
    st.sampled_from(GROUP_SETTINGS),
    ranker=st.sampled_from(["paper", "paper", "pure"]),
    neighbours=st.integers(1, 5),
    top=st.integers(1, 6),
    repeats=st.booleans(),
)


def build_actions_strategy(**argument_strategies):
    """Return a strategy for lists of (action name, argument), given a strategy for each action's argument."""
    actions = [st.tuples(st.just(name), strategy) for name, strategy in argument_strategies.items()]
    return st.lists(st.one_of(actions), min_size=4, max_size=20)


def assert_engine_matches(engine, reference, user_ids, as_of):
    """Assert that `engine` has the ratings, neighbours and lists of `reference` at time `as_of`."""
    for recommendation in engine.recommend(user_ids, at=as_of):
        user_id = recommendation.user_id
        assert engine.ratings(user_id) == reference.get_ratings(user_id)
        assert engine.norm(user_id) == pytest.approx(reference.compute_norm(user_id))
        assert_scores_match(engine.neighbours(user_id), reference.find_neighbours(user_id))
        assert_scores_match(get_neighbour_scores(recommendation), reference.score_items(user_id))
        assert recommendation.item_ids == reference.build_list(user_id)


@hypothesis_settings(max_examples=200)
@given(
    settings_strategy,
    build_actions_strategy(
        purchase=rows_strategy,
        launch=st.tuples(item_strategy, time_strategy),
        duplicate=rng_strategy,
        advance_clock=time_strategy,
    ),
)
def test_engine_matches_reference_after_purchases(similarity, base_settings, actions):
    """Purchases arrive in any order, among duplicates, launches and clock advances."""
    settings = base_settings.model_copy(update={"similarity": similarity})
    engine = Recommender(settings)
    purchases = []
    launches = {}
    stream_time = T0
    for action in actions:
        match action:
            case "purchase", rows:
                purchases += rows
                add_rows(engine, rows)
            case "duplicate", rng if purchases:
                add_rows(engine, rng.choices(purchases, k=10))
            case "launch", (item_id, time):
                launches[item_id] = max(time, launches.get(item_id, 0))
                engine.add_launches([item_id], [time])
            case "advance_clock", time:
                stream_time = max(stream_time, time)
        reference = Reference(settings, purchases, launches, stream_time)
        assert_engine_matches(engine, reference, USER_IDS, stream_time)


@hypothesis_settings(max_examples=200)
@given(
    settings_strategy,
    build_actions_strategy(
        purchase=rows_strategy,
        refund_purchases=rng_strategy,
        refund=rows_strategy,
        erase=st.tuples(user_strategy, time_strategy),
        withdraw=item_strategy,
        set_clock=time_strategy,
    ),
)
def test_index_matches_reference_after_removals(similarity, base_settings, actions):
    """Removals are refunds, erasures and withdrawn items. The stream time moves in both directions."""
    settings = base_settings.model_copy(update={"similarity": similarity})
    index = Index(settings)
    ranker = create_ranker(index)
    stream_time = T0 + 50 * DAY
    purchases = []
    refunds = []
    erasures = []
    withdrawn_item_ids = set()
    for action in actions:
        events = Events()
        match action:
            case "purchase", rows:
                purchases += rows
                events = make_events(rows)
            case "refund", rows:
                refunds += rows
                events = make_events(rows, is_refund=True)
            case "refund_purchases", rng if purchases:
                rows = [
                    (user_id, item_id, time + rng.choice([0, 5 * DAY]))
                    for user_id, item_id, time in rng.choices(purchases, k=4)
                ]
                refunds += rows
                events = make_events(rows, is_refund=True)
            case "erase", (user_id, time):
                erasures.append((user_id, time * SECOND))
                events = Events(erasures=[Erasure(user_id, time * SECOND)])
            case "withdraw", item_id:
                withdrawn_item_ids.add(item_id)
                events = Events(item_changes=[ItemChange(item_id, 0, {"available": False})])
            case "set_clock", time:
                stream_time = time
        index.apply_events(events, stream_time * SECOND)

        interactions = [
            Interaction(user_id, item_id, time * SECOND, event_type)
            for event_type, typed_rows in (("purchase", purchases), ("refund", refunds))
            for user_id, item_id, time in typed_rows
        ]
        _, sales, returned = resolve_interactions(interactions, erasures)
        reference = Reference(settings, sales, {}, stream_time, withdrawn_item_ids, returned)
        ranking = ranker.rank(index.users.get_indexes(USER_IDS))
        (lists,) = to_unpadded_lists(ranking.items, index.items.ids[ranking.items])
        assert lists == [reference.build_list(user_id) for user_id in USER_IDS]
        users = np.arange(len(index.users))
        expected_norms = [reference.compute_norm(user_id) for user_id in index.users.ids[users]]
        assert index.compute_norms(users) == pytest.approx(expected_norms)


@pytest.mark.parametrize("ranker", ["paper", "pure"])
def test_shuffled_batches_match_reference(similarity, ranker):
    """The log is large enough for every neighbour search path."""
    settings = Settings(ranker=ranker, similarity=similarity)
    log = generate_log(8000)
    purchases = list(log.iter_rows())
    purchases += [(f"light-{user}", f"rare-{user % 7}", log.times[user * 50]) for user in range(60)]
    batches = np.array_split(np.random.default_rng(1).permutation(len(purchases)), 40)
    engine = Recommender(settings)
    for row_indexes, stream_time in zip(batches, log.times[::200], strict=True):
        add_rows(engine, [purchases[row_index] for row_index in row_indexes])
        engine.recommend([], at=stream_time)

    as_of = max(log.times)
    reference = Reference(settings, purchases, {}, as_of)
    assert_engine_matches(engine, reference, reference.users, as_of)
