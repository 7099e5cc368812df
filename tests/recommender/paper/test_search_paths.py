"""Each fast path of the `paper` ranker is exercised, and matches the dense reference implementation."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from benchmarks.logs import ShopShape, generate_log, generate_single_purchase_log
from recommender import Recommender, Settings
from recommender.events import Events, ItemChange
from recommender.native.jit import UncheckedKernel
from recommender.paper import batch_plan, dense_columns, neighbours, ranker, sparse_columns
from recommender.paper.batch_cache import BatchCache
from recommender.paper.dot_products import FLOAT32_EXACT_LIMIT
from recommender.ranking.query import RankingQuery
from recommender.ranking.result import to_unpadded_lists
from recommender.reasons import NEIGHBOURS
from tests.support.engines import add_rows, assert_scores_match
from tests.support.pipeline_harness import DAY, T0
from tests.support.reference import Reference

pytestmark = pytest.mark.parametrize("similarity", ["cosine", "pearson"])

WIDE_TABLE = [[0.1, 9, 25.5], [3, 0.2, 12], [25.4, 1, 7]]  # One scaled rating fits a byte, but no sum does.
FINE_TABLE = [[8.001, 91.999, 50.001], [77.777, 3, 100], [12.345, 98.765, 20.007]]  # None fits a byte.
DENSE_SHOP = ShopShape(
    purchases_per_user=40, purchases_per_item=30, purchases_per_basket=4, user_exponent=0.5, item_exponent=0.8
)
SPARSE_SHOP = ShopShape(
    purchases_per_user=3, purchases_per_item=4, purchases_per_basket=1, user_exponent=0.7, item_exponent=0.9
)


class Scenario:
    """An engine with `purchases`, in which `withdrawn_item_ids` are unavailable, and its reference."""

    def __init__(self, purchases, withdrawn_item_ids=(), **setting_values):
        self.purchases = list(purchases)
        self.withdrawn_item_ids = set(withdrawn_item_ids)
        self.settings = Settings(**({"ranker": "paper"} | setting_values))
        self.as_of = max(time for _, _, time in self.purchases)
        self.engine = Recommender(self.settings)
        self.index = self.engine._index
        self.ranker = self.engine._ranker
        add_rows(self.engine, self.purchases)
        changes = [ItemChange(item_id, 0, {"available": False}) for item_id in withdrawn_item_ids]
        self.index.apply_events(Events(item_changes=changes))
        self.engine.recommend([], at=self.as_of)

    def build_reference(self):
        return Reference(self.settings, self.purchases, {}, self.as_of, self.withdrawn_item_ids)

    def rank_users(self, user_ids):
        return self.ranker.rank(self.index.users.get_indexes(user_ids))

    def assert_all_users_match(self, batch_size=10**6):
        """Rank all users, `batch_size` in each call. A batch of several users also gets an unknown one."""
        reference = self.build_reference()
        for start in range(0, len(reference.users), batch_size):
            user_ids = reference.users[start : start + batch_size]
            if batch_size > 1:
                user_ids = ["unknown", *user_ids]
            self.assert_ranking_matches(self.rank_users(user_ids), reference, user_ids)

    def assert_ranking_matches(self, ranking, reference, user_ids):
        """Assert that `ranking` has the neighbours, scores and items of `reference` for `user_ids`."""
        neighbour_columns = to_unpadded_lists(
            ranking.neighbours, self.index.users.ids[ranking.neighbours], ranking.similarities
        )
        list_columns = to_unpadded_lists(
            ranking.items, self.index.items.ids[ranking.items], ranking.scores, ranking.reasons
        )
        for user_id, neighbour_ids, similarities, item_ids, scores, reasons in zip(
            user_ids, *neighbour_columns, *list_columns, strict=True
        ):
            similarities_by_id = dict(zip(neighbour_ids, similarities, strict=True))
            assert_scores_match(similarities_by_id, reference.find_neighbours(user_id))
            voted_scores = dict(zip(item_ids[: reasons.count(NEIGHBOURS)], scores, strict=False))
            assert_scores_match(voted_scores, reference.score_items(user_id))
            assert item_ids == reference.build_list(user_id)


def generate_rows(purchase_count, **options):
    return generate_log(purchase_count, **options).iter_rows()


def draw_purchase_time(rng):
    """Return a time in one of the three default purchase groups."""
    return T0 - int(rng.integers(3)) * 30 * DAY


@pytest.fixture(autouse=True)
def _check_kernel_signatures():
    """Dispatch every call of an unchecked kernel, and assert that its argument types never vary."""
    kernels = [batch_plan._estimate_workloads, neighbours.find_neighbours, ranker._build_lists]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(UncheckedKernel, "__call__", lambda self, *arguments: self.checked(*arguments))
        yield
    assert [len(kernel.checked.signatures) for kernel in kernels] == [1, 1, 1]


@pytest.fixture
def batch_caches(monkeypatch):
    """The results of `BatchCache.allocate` during the test, in order."""
    caches = []
    allocate = BatchCache.allocate

    def allocate_and_record(*arguments):
        caches.append(allocate(*arguments))
        return caches[-1]

    monkeypatch.setattr(BatchCache, "allocate", allocate_and_record)
    return caches


@pytest.mark.parametrize(
    ("setting_values", "column_group_size"),
    [
        ({}, 7),
        ({"ranker": "pure", "repeats": True}, 7),
        ({"neighbours": 70, "top": 50}, 7),
        ({"table": WIDE_TABLE}, 1),
        ({"table": FINE_TABLE}, 0),
    ],
)
@pytest.mark.parametrize("block_size", [1, 50])
def test_dense_columns_match_reference(
    similarity, setting_values, column_group_size, block_size, batch_caches, monkeypatch
):
    """Columns are summed for `block_size` rows at a time. A `column_group_size` of 0 means no columns."""
    column_length = dense_columns._compute_column_length(200)
    monkeypatch.setattr(sparse_columns, "_QUEUE_CAPACITY", 3 * sparse_columns._CHUNK_SIZE)
    monkeypatch.setattr(dense_columns, "_MAX_COLUMN_BYTES", 100 * column_length)
    if block_size > 1:
        monkeypatch.setattr(dense_columns, "_CPU_CACHE_BYTES", 0)
        monkeypatch.setattr(dense_columns, "_MIN_COLUMNS_PER_BLOCK_ROW", 0)
        monkeypatch.setattr(dense_columns, "_MAX_BLOCK_ELEMENTS", block_size * column_length)
    scenario = Scenario(generate_rows(8000, shape=DENSE_SHOP), similarity=similarity, **setting_values)
    scenario.assert_all_users_match()

    cache = batch_caches[-1]
    has_dense_columns = column_group_size > 0
    has_sparse_columns = len(cache.sparse_columns.item_offsets) > 0
    assert len(cache.launch_groups)
    assert has_sparse_columns == (block_size > 1 and has_dense_columns)
    assert cache.dense_columns.column_group_size == column_group_size
    assert len(cache.dense_columns.items) == (99 if has_dense_columns else 0)
    assert len(cache.dense_columns.dot_products) == (block_size if has_dense_columns else 0)


def test_blocks_with_and_without_sparse_columns(similarity, batch_caches, monkeypatch):
    """The large batch has a sparse column of over two chunks, and the small batches have none."""
    monkeypatch.setattr(dense_columns, "_CPU_CACHE_BYTES", 0)
    monkeypatch.setattr(dense_columns, "_MIN_COLUMNS_PER_BLOCK_ROW", 1)
    monkeypatch.setattr(dense_columns, "_MAX_COLUMN_BYTES", 4 * dense_columns._compute_column_length(400))
    scenario = Scenario(generate_rows(16_000, shape=DENSE_SHOP), similarity=similarity)
    scenario.assert_all_users_match()
    assert np.diff(batch_caches[-1].sparse_columns.item_offsets).max() > 2 * sparse_columns._CHUNK_SIZE

    scenario.assert_all_users_match(batch_size=80)
    assert len(batch_caches[-1].dense_columns.dot_products) > 1
    assert not len(batch_caches[-1].sparse_columns.item_offsets)


def test_single_item_user_pruning_is_exact(similarity):
    """A user with one item is pruned only if enough equivalent users precede them."""
    rng = np.random.default_rng(0)
    purchases = [
        (f"u{user}", f"i{item}", draw_purchase_time(rng))
        for user in rng.permutation(400)
        for item in rng.geometric(0.25, rng.choice([1, 1, 1, 2, 5]))
    ]
    scenario = Scenario(purchases, similarity=similarity)
    scenario.assert_all_users_match()
    user_weights = scenario.ranker._search_buffers.dense_estimates.weights[:400]
    assert np.count_nonzero(user_weights == 0) > 100
    scenario.assert_all_users_match(batch_size=16)


@pytest.mark.parametrize("batch_size", [1, 16, 1000])
def test_mixed_workloads_match_reference(similarity, batch_size, batch_caches):
    """Posting counts fall on both sides of the thresholds that select the search path."""
    scenario = Scenario(generate_rows(3000, shape=SPARSE_SHOP), similarity=similarity)
    user_count = len(scenario.index.users)
    plan = batch_plan.BatchPlan.build(scenario.index.arrays, np.arange(user_count), ranker._EMPTY_ROW)
    posting_counts = plan.workloads >> batch_plan.HASH_BITS
    assert posting_counts.min() * neighbours._USERS_SCANNED_PER_POSTING < user_count
    assert posting_counts.max() * neighbours._USERS_WEIGHTED_PER_POSTING > user_count

    scenario.assert_all_users_match(batch_size)
    assert any(len(cache.dense_columns.items) for cache in batch_caches) == (batch_size == 1000)


@pytest.mark.parametrize("batch_size", [1, 1000])
def test_dot_products_exceed_float32_precision(similarity, batch_size):
    rng = np.random.default_rng(0)
    purchases = [
        (f"u{user}", f"i{item}", draw_purchase_time(rng))
        for user in range(60)
        for item in rng.permutation(24)[: 24 if user % 10 == 0 else 20]
    ]
    scenario = Scenario(purchases, similarity=similarity, table=[[99.711, 99.843, 99.999]] * 3, neighbours=3)
    assert scenario.index.arrays.time_groups.rating_table.min() ** 2 > FLOAT32_EXACT_LIMIT
    scenario.assert_all_users_match(batch_size)


def test_cart_dot_products_exceed_float32_precision(similarity):
    """The exact dot product merges rows in item order, whatever the order of the cart."""
    purchases = [("a", f"i{item}", T0) for item in range(6)] + [("b", "i3", T0), ("c", "i9", T0)]
    scenario = Scenario(purchases, similarity=similarity, table=[[99.711, 99.843, 99.999]] * 3)
    cart_ids = ["i2", "i0", "i1"]
    index = scenario.index
    query = RankingQuery(10, index.items.get_known_indexes(cart_ids))
    ranking = scenario.ranker.rank_query(int(index.users.get_indexes(["b"])[0]), query)
    with_cart = purchases + [("b", item_id, scenario.as_of) for item_id in cart_ids]
    expected = Reference(scenario.settings, with_cart, {}, scenario.as_of).find_neighbours("b")
    assert ranking.similarities[0, 0] == pytest.approx(expected["a"])


@pytest.mark.parametrize(
    "id_format", ["{}", "shop/customer/{}", "{:d}-long-alike", "{parity}-long-alike-{}", "é{}ß"]
)
def test_many_ties_break_by_id(similarity, id_format):
    def format_id(generated_id):
        index = int(generated_id[1:])
        return id_format.format(index, parity=index % 2)

    pairs = [(user_id, item_id) for user_id, item_id, _ in generate_single_purchase_log(600).iter_rows()]
    pairs += [("u9999", f"i{item}") for item in range(100, 300)]
    pairs.append(("u9998", "i100"))
    purchases = [(format_id(user_id), format_id(item_id), T0) for user_id, item_id in pairs]
    Scenario(purchases, similarity=similarity).assert_all_users_match()


@hypothesis_settings(max_examples=60)
@given(
    st.lists(st.text("a\0ÿ😀", min_size=1, max_size=12), min_size=2, max_size=12, unique=True), st.randoms()
)
def test_tie_order_survives_shrinking_id_prefix(similarity, suffixes, rng):
    """Each new user may shorten the prefix that all user ids share."""
    long_id = "a" * 70
    purchases = [(long_id, "mug", T0), (long_id + "a", "mug", T0), (long_id, "tea", T0)]
    scenario = Scenario(purchases, similarity=similarity, neighbours=3)
    scenario.assert_all_users_match()
    for suffix in suffixes:
        purchase = (long_id[: rng.randrange(71)] + suffix + ".", "mug", T0)
        scenario.purchases.append(purchase)
        add_rows(scenario.engine, [purchase])
        scenario.assert_all_users_match()


def test_withdrawn_bestsellers_are_excluded(similarity):
    log = generate_log(4000)
    item_ids, sale_counts = np.unique(log.item_ids, return_counts=True)
    bestsellers = item_ids[np.argsort(-sale_counts)[:30]].tolist()
    Scenario(log.iter_rows(), withdrawn_item_ids=bestsellers, similarity=similarity).assert_all_users_match()


@pytest.mark.parametrize("top", [3, 10, 60])
def test_query_applies_cart_and_exclusions(similarity, top):
    """Cart items count as the user's purchases, but not as sales for trending."""
    scenario = Scenario(generate_rows(4000), similarity=similarity)
    items = scenario.index.items
    base_reference = scenario.build_reference()
    all_item_ids = base_reference.items
    query_settings = scenario.settings.model_copy(update={"top": top})
    for query_index, user_id in enumerate(["unknown", *base_reference.users[:6]]):
        cart_ids = all_item_ids[query_index::30]
        excluded_ids = all_item_ids[1::7]
        allowed_ids = all_item_ids[::2] if query_index % 2 else all_item_ids

        purchases = scenario.purchases + [(user_id, item_id, scenario.as_of) for item_id in cart_ids]
        ineligible_ids = set(excluded_ids) | (set(all_item_ids) - set(allowed_ids))
        reference = Reference(query_settings, purchases, {}, scenario.as_of, ineligible_ids)
        reference.decayed_sales = base_reference.decayed_sales

        query = RankingQuery(
            top,
            items.get_known_indexes(cart_ids),
            items.get_known_indexes(excluded_ids),
            items.get_known_indexes(allowed_ids),
        )
        user = int(scenario.index.users.get_indexes([user_id])[0])
        scenario.assert_ranking_matches(scenario.ranker.rank_query(user, query), reference, [user_id])


def test_trending_has_no_neighbours(similarity):
    scenario = Scenario(generate_rows(4000), ranker="trending", similarity=similarity)
    reference = scenario.build_reference()
    reference.find_neighbours = lambda user_id: {}
    scenario.assert_ranking_matches(scenario.rank_users(reference.users), reference, reference.users)


def test_rank_accepts_strided_and_unsigned_arrays(similarity):
    scenario = Scenario(generate_rows(1000), similarity=similarity)
    users = np.arange(40)
    for even_users in (users[::2], users[::2].astype(np.uint32)):
        assert (scenario.ranker.rank(even_users).items == scenario.ranker.rank(users).items[::2]).all()
