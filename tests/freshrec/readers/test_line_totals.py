"""The sums of the rows that repeat one item of one order."""

import random
import threading
from pathlib import Path

import polars as pl
import pytest

from freshrec.readers.formats import tables
from freshrec.readers.interpretation.line_totals import align_frames_to_orders
from freshrec.readers.loader import load_index
from freshrec.settings.app import AppSettings
from recommender.events import EventType
from tests.support.pipeline_harness import T0

HEADER = "InvoiceNo,CustomerID,StockCode,InvoiceDate,Quantity,UnitPrice,Status"
ROWS = [
    f"1,ann,mug,{T0},1,0.1,paid",
    f"1,ann,tea,{T0},2,3,paid",
    f"1,ann,mug,{T0},1,0.2,paid",
    f"1,ann,mug,{T0 + 60},1,0.3,paid",
    f"1,ann,tea,{T0},2,3,paid",
    f"C2,ann,tea,{T0 + 900},-2,3,paid",
    f"C2,ann,mug,{T0 + 900},-2,0.1,paid",
    f"C3,ann,tea,{T0 + 900},-2,3,paid",
    # Two versions of one line.
    f"4,ann,pot,{T0},1,5,paid",
    f"4,ann,pot,{T0},1,5,returned",
]


@pytest.mark.parametrize("rows_per_frame", [1, 3, 100])
def test_repeated_lines_are_summed_in_any_order(monkeypatch, rows_per_frame):
    monkeypatch.setattr(tables, "ROWS_PER_FRAME", rows_per_frame)
    rows = random.Random(rows_per_frame).sample(ROWS, len(ROWS))
    path = Path("orders.csv")
    path.write_text("\n".join([HEADER, *rows]))
    index, _ = load_index(AppSettings(ranker="pure"), [path], None)

    users = index.users.get_indexes(["ann"])
    lines, _ = index.get_interactions(users)
    fields = lines[["item", "event_type", "quantity", "value"]].tolist()
    assert sorted((index.items.ids[item], *details) for item, *details in fields) == [
        ("mug", EventType.PURCHASE, 3, 0.6),
        ("mug", EventType.REFUND, 2, 0.2),
        ("pot", EventType.PURCHASE, 1, 5),
        ("pot", EventType.REFUND, 1, 5),
        ("tea", EventType.PURCHASE, 4, 12),
        ("tea", EventType.REFUND, 4, 12),
    ]
    assert index.items.ids[index.get_owned_items(users[0])].tolist() == ["mug"]


def make_frame(order_ids):
    return pl.DataFrame({"order": list(order_ids)}).with_columns(user=pl.lit("u"), time=pl.lit("t"))


def test_pipe_frames_end_at_order_boundaries():
    frames = align_frames_to_orders(map(make_frame, ["a" * 600 + "b", "b" * 600, "bc"]))
    assert ["".join(frame["order"]) for frame in frames] == ["a" * 600, "b" * 602, "c"]


def test_idle_pipe_releases_last_order():
    is_closed = threading.Event()

    def read_frames():
        yield make_frame("a")
        is_closed.wait()

    frames = align_frames_to_orders(read_frames())
    assert next(frames)["order"].to_list() == ["a"]
    is_closed.set()
    assert list(frames) == []
