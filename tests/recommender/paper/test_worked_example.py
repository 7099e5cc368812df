"""Every value of the worked example in docs/method.md, through every interface. Dates are MM-DD in 2004."""

import json
from datetime import datetime
from typing import NamedTuple

import pytest

from recommender import Recommender, Settings
from tests.support.commands import collect_lists, parse_json_lines, run_freshrec, wait_until, write_csv
from tests.support.engines import add_rows, get_neighbour_scores


class ExpectedUser(NamedTuple):
    """One user's values at one date. Neighbours and scores are in rank order, rounded to 4 decimals."""

    ratings: dict[str, float]
    norm: float
    cosine_neighbours: dict[str, float]
    cosine_scores: dict[str, float]
    pearson_neighbours: dict[str, float]


USER_IDS = ["A", "B", "C"]
LAUNCHES = [("1", "06-01"), ("2", "07-15"), ("3", "06-10"), ("4", "08-10")]
PURCHASES = [
    ("A", "1", "06-05"),
    ("A", "3", "07-20"),
    ("A", "4", "08-20"),
    ("B", "2", "08-25"),
    ("B", "3", "08-05"),
    ("C", "1", "08-12"),
    ("C", "4", "08-15"),
]
EXPECTED = {
    "08-31": {
        "A": ExpectedUser(
            {"1": 0.7, "3": 1.7, "4": 3.3}, 3.7776, {"C": 0.7935, "B": 0.3011}, {"2": -0.6542}, {"C": 0.5631}
        ),
        "B": ExpectedUser({"2": 3.0, "3": 2.7}, 4.0361, {"A": 0.3011}, {"4": 1.875, "1": -0.725}, {}),
        "C": ExpectedUser({"1": 2.7, "4": 3.3}, 4.2638, {"A": 0.7935}, {"3": 0.275}, {"A": 0.5631}),
    },
    "09-20": {
        "A": ExpectedUser(
            {"1": 0.7, "3": 0.7, "4": 2.0}, 2.2316, {"C": 0.8860, "B": 0.1671}, {"2": -0.5243}, {"C": 0.7596}
        ),
        "B": ExpectedUser({"2": 2.7, "3": 1.7}, 3.1906, {"A": 0.1671}, {"4": 1.15, "1": -0.15}, {}),
        "C": ExpectedUser({"1": 1.7, "4": 2.0}, 2.6249, {"A": 0.8860}, {"3": -0.15}, {"A": 0.7596}),
    },
}
CASES = [("08-31", "cosine"), ("09-20", "cosine"), ("08-31", "pearson"), ("09-20", "pearson")]


def format_date(date):
    return f"2004-{date}T00:00:00Z"


def to_unix_seconds(date):
    return datetime.fromisoformat(format_date(date)).timestamp()


def get_paper_flags(date, similarity):
    return ["--ranker", "paper", "--similarity", similarity, "--at", format_date(date)]


def assert_rounded_scores(pairs, expected):
    """Assert that the (id, value) `pairs`, rounded to 4 decimals, are the items of `expected` in order."""
    assert [(id_, round(value, 4)) for id_, value in pairs] == list(expected.items())


def assert_user_state(expected, similarity, ratings, norm, neighbours):
    assert ratings == expected.ratings
    assert round(norm, 4) == expected.norm
    expected_neighbours = (
        expected.cosine_neighbours if similarity == "cosine" else expected.pearson_neighbours
    )
    assert_rounded_scores(neighbours, expected_neighbours)


def assert_stored_state(date, similarity, *store_flags):
    """Assert what `freshrec inspect` prints for each user in the store that `store_flags` select."""
    for user_id in USER_IDS:
        state = json.loads(run_freshrec("inspect", user_id, "--json", *store_flags).stdout)
        neighbours = [(neighbour["user_id"], neighbour["similarity"]) for neighbour in state["neighbours"]]
        assert_user_state(EXPECTED[date][user_id], similarity, state["ratings"], state["norm"], neighbours)
        assert state["list"]["user_id"] == user_id


def assert_cosine_lists(date, messages_by_user):
    assert messages_by_user.keys() == set(USER_IDS)
    for user_id, message in messages_by_user.items():
        scores = [
            (item["item_id"], item["score"]) for item in message["items"] if item["reason"] == "neighbours"
        ]
        assert_rounded_scores(scores, EXPECTED[date][user_id].cosine_scores)
        assert message["as_of"] == format_date(date)
        assert message["ranker"] == "paper"
        assert message["schema_version"] == 1
    reasons = [(item["item_id"], item["reason"]) for item in messages_by_user["C"]["items"]]
    assert reasons == [("3", "neighbours"), ("2", "trending")]


@pytest.fixture
def file_arguments(tmp_path):
    """Command arguments that name CSV files of PURCHASES and LAUNCHES."""
    purchase_rows = [(user_id, item_id, format_date(date)) for user_id, item_id, date in PURCHASES]
    item_rows = [(item_id, format_date(date)) for item_id, date in LAUNCHES]
    purchases_path = write_csv(tmp_path / "p.csv", "user_id,item_id,timestamp", purchase_rows)
    items_path = write_csv(tmp_path / "i.csv", "item_id,launched_at", item_rows)
    return [purchases_path, "--items", items_path]


@pytest.mark.parametrize("similarity", ["cosine", "pearson"])
def test_python_api_matches_example(similarity):
    engine = Recommender(Settings(ranker="paper", similarity=similarity))
    engine.add_launches([item_id for item_id, _ in LAUNCHES], [to_unix_seconds(date) for _, date in LAUNCHES])
    add_rows(engine, [(user_id, item_id, to_unix_seconds(date)) for user_id, item_id, date in PURCHASES])
    for date, expected_by_user in EXPECTED.items():
        recommendations = engine.recommend(USER_IDS, at=to_unix_seconds(date))
        for user_id, recommendation in zip(USER_IDS, recommendations, strict=True):
            expected = expected_by_user[user_id]
            neighbours = engine.neighbours(user_id).items()
            assert_user_state(expected, similarity, engine.ratings(user_id), engine.norm(user_id), neighbours)
            if similarity == "cosine":
                assert_rounded_scores(get_neighbour_scores(recommendation).items(), expected.cosine_scores)


@pytest.mark.parametrize("date", EXPECTED)
def test_recommend_command_matches_example(file_arguments, date):
    lists = collect_lists("recommend", *file_arguments, "--ranker", "paper", "--at", format_date(date))
    assert_cosine_lists(date, lists)


@pytest.mark.parametrize(("date", "similarity"), CASES)
def test_run_command_matches_example(file_arguments, date, similarity):
    lists = collect_lists("run", *file_arguments, *get_paper_flags(date, similarity), "--data-dir", "data")
    assert_stored_state(date, similarity, "--data-dir", "data")
    if similarity == "cosine":
        assert_cosine_lists(date, lists)


def test_stored_state_follows_time_and_settings(file_arguments):
    """The later runs have no input files."""
    run_freshrec("run", *file_arguments, "--at", format_date("08-31"), "--data-dir", "data")
    for date, similarity in [("09-20", "cosine"), ("08-31", "pearson")]:
        run_freshrec("run", *get_paper_flags(date, similarity), "--data-dir", "data")
        assert_stored_state(date, similarity, "--data-dir", "data")


@pytest.mark.parametrize(("date", "similarity"), CASES)
def test_kafka_worker_matches_example(file_arguments, cluster, date, similarity):
    run_freshrec("send", *file_arguments, *cluster.flags)
    cluster.start_worker(*get_paper_flags(date, similarity))

    def assert_all_published():
        assert len(cluster.read_lists()) == len(USER_IDS)

    wait_until(assert_all_published)
    assert_stored_state(date, similarity, "--redis", cluster.redis_url, "--prefix", cluster.prefix)
    if similarity == "cosine":
        assert_cosine_lists(date, cluster.read_lists())
        tail_messages = parse_json_lines(run_freshrec("tail", "--no-follow", *cluster.flags).stdout)
        tail_messages.sort(key=lambda message: message["user_id"])
        assert tail_messages == [cluster.read_lists()[user_id] for user_id in USER_IDS]
