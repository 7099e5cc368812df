"""The time to add purchases and recompute their buyers' lists: against rtrec, and at two shop sizes."""

from collections.abc import Iterator
from functools import partial
from statistics import median

from benchmarks.logs import PurchaseLog
from benchmarks.results import Result
from benchmarks.timing import measure_interleaved, measure_seconds
from recommender import Recommender

_BATCH_SIZE = 1000  # purchases
_SCALING_BATCH_COUNT = 9


def compare_with_rtrec(log: PurchaseLog, run_count: int) -> Iterator[Result]:
    """Yield the median milliseconds per batch, over the last `run_count` batches of `log`."""
    from rtrec.models import SLIM

    history, batches = _split_log(log, run_count)
    engine = _create_engine(history)
    slim = SLIM(nn_feature_selection=50)
    slim.add_interactions(_to_rtrec_interactions(history))
    slim.bulk_fit(parallel=True, progress_bar=False)

    def update_freshrec(batch: PurchaseLog) -> None:
        engine.add_purchases(batch.user_ids, batch.item_ids, batch.times)
        engine.recommend(sorted(set(batch.user_ids)))

    def update_rtrec(batch: PurchaseLog) -> None:
        slim.fit(_to_rtrec_interactions(batch), progress_bar=False)
        slim.recommend_batch(sorted(set(batch.user_ids)))

    freshrec_batches = iter(batches)
    rtrec_batches = iter(batches)
    durations_ms = measure_interleaved(
        run_count,
        {
            "freshrec": lambda: 1000 * measure_seconds(partial(update_freshrec, next(freshrec_batches))),
            "rtrec": lambda: 1000 * measure_seconds(partial(update_rtrec, next(rtrec_batches))),
        },
    )
    yield Result(
        "1,000 purchases and their lists, ms",
        log.name,
        durations_ms["freshrec"],
        durations_ms["rtrec"],
        "rtrec",
        min_ratio=20,
        is_speedup=True,
    )


def measure_scaling(large_log: PurchaseLog, small_log: PurchaseLog) -> Iterator[Result]:
    """Yield the microseconds per event and per list on `large_log`, with `small_log` as the baseline."""
    large_costs = _measure_unit_costs(large_log)
    small_costs = _measure_unit_costs(small_log)
    for unit, cost in large_costs.items():
        label = f"`blend`, µs for each {unit}"
        yield Result(label, large_log.name, cost, small_costs[unit], small_log.name, max_ratio=1.5)


def _measure_unit_costs(log: PurchaseLog) -> dict[str, float]:
    """Return the median microseconds per "event", which includes training, and per "list"."""
    history, batches = _split_log(log, _SCALING_BATCH_COUNT)
    engine = _create_engine(history)
    seconds_per_event = []
    seconds_per_list = []
    for batch in batches:
        buyer_ids = sorted(set(batch.user_ids))
        add_batch = partial(engine.add_purchases, batch.user_ids, batch.item_ids, batch.times)
        seconds_per_event.append(measure_seconds(add_batch) / _BATCH_SIZE)
        seconds_per_list.append(measure_seconds(partial(engine.recommend, buyer_ids)) / len(buyer_ids))
    return {"event": 1e6 * median(seconds_per_event), "list": 1e6 * median(seconds_per_list)}


def _split_log(log: PurchaseLog, batch_count: int) -> tuple[PurchaseLog, list[PurchaseLog]]:
    """Return the history before the last `batch_count` batches of `log`, and those batches."""
    row_count = len(log.times)
    starts = range(row_count - batch_count * _BATCH_SIZE, row_count, _BATCH_SIZE)
    history = log.select_rows(slice(starts[0]))
    return history, [log.select_rows(slice(start, start + _BATCH_SIZE)) for start in starts]


def _create_engine(history: PurchaseLog) -> Recommender:
    """Return a default engine with the purchases of `history`, after one warm-up call."""
    engine = Recommender()
    engine.add_purchases(history.user_ids, history.item_ids, history.times)
    engine.recommend(history.user_ids[:1])
    return engine


def _to_rtrec_interactions(log: PurchaseLog) -> list[tuple[str, str, int, float]]:
    """Return the rows of `log`, each with a rating of 1."""
    return [(*row, 1.0) for row in log.iter_rows()]
