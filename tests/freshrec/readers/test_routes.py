"""The same records give the same index from a topic, over HTTP, from JSON Lines and from CSV."""

import asyncio
import csv
import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from freshrec.readers.batches import read_batches
from freshrec.readers.import_report import ImportReport
from freshrec.readers.source import Source
from freshrec.settings.app import AppSettings
from freshrec.web.api_routes import ApiRoutes
from recommender.index.index import Index
from streams.serialization.event_parser import parse_batches
from streams.serialization.order_mapper import OrderMapper
from tests.support.pipeline_harness import T0, make_batch

SETTINGS = AppSettings(ranker="pure", guest_ids="Till@Shop.test")
PURCHASE_VALUES = {
    ("event_type", "Event"): [
        "purchase",
        "Sale",
        "view",
        "signup",
        "other",
        "refund",
        "cancel",
        "creditnote",
    ],
    ("status", "order_status"): ["paid", "wc-cancelled", "refunded", "Returned", "failed", "N/A"],
    ("financial_status",): ["voided", "pending"],
    ("cancelled_at",): ["2023-11-20", False, "0000-00-00"],
    ("quantity", "qty"): [1, 12, "2", 0.5, -1, "(3)", 0, "some", 1e30],
    ("order_id", "InvoiceNo"): ["A", "B", 7, "7.0", "", "null"],
    ("value", "line_total"): [9.5, "1.234,50", -4, "free", 1e300],
    ("price",): [2.5, "£3"],
}
ITEM_VALUES = {
    ("available", "in_stock"): [True, False, "no", "Yes", 0, 3, "sold out"],
    ("recommendable",): [True, "false"],
}


@st.composite
def generate_records(draw, kind):
    """Return records with distinct times and items. Repeats of a line are summed in a table only."""
    values_by_names = PURCHASE_VALUES if kind == "purchases" else ITEM_VALUES
    fields = {
        draw(st.sampled_from(names)): st.sampled_from(values) for names, values in values_by_names.items()
    }
    user_ids = st.sampled_from(["ann", "ann", "Bo@X.test", "bo@x.test", 7, "guest", None, "till@shop.TEST"])
    required_fields = {"user_id": user_ids} if kind == "purchases" else {}
    records = draw(st.lists(st.fixed_dictionaries(required_fields, optional=fields), min_size=1, max_size=12))
    return [
        record | {"item_id": f"i{index}", "timestamp": T0 + index} for index, record in enumerate(records)
    ]


async def read_over_http(kind, records):
    batches = []

    async def submit_batch(batch):
        batches.append(batch)
        return True

    routes = ApiRoutes(SimpleNamespace(accepts_events=True, submit_batch=submit_batch), SETTINGS)
    application = web.Application()
    application.router.add_post("/", routes.add_purchases if kind == "purchases" else routes.add_items)
    async with TestClient(TestServer(application)) as client:
        reply = await (await client.post("/", json=records)).json()
    assert reply["accepted"] == sum(len(batch.values) for batch in batches)
    assert reply["accepted"] + reply.get("filtered", 0) == len(records)
    return batches


async def read_path(kind, path):
    sources = [Source(path, kind)]
    return [batch async for batch in read_batches(sources, SETTINGS, ImportReport(lambda _: None))]


def build_state(batches):
    """Return the interactions and catalogue that `batches` give, and their filtered count."""
    index = Index(SETTINGS)
    filtered_count = 0
    for batch in batches:
        result = parse_batches(batch, mapper=OrderMapper(SETTINGS))
        assert result.rejections == []
        filtered_count += result.filtered_count
        index.apply_events(result.events)
    lines, lengths = index.get_interactions(np.arange(len(index.users)))
    user_ids = np.repeat(index.users.ids[: len(index.users)], lengths)
    details = lines[["time", "event_type", "order_hash", "quantity", "value"]].tolist()
    interactions = sorted(zip(user_ids, index.items.ids[lines["item"]], details, strict=True))
    return (interactions, dict(index.catalogue)), filtered_count


@settings(max_examples=100, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.sampled_from(["purchases", "purchases", "items"]), st.data())
def test_every_route_stores_the_same(kind, data):
    records = data.draw(generate_records(kind))
    json_path = Path("records.jsonl")
    json_path.write_text("".join(f"{json.dumps(record)}\n" for record in records))
    csv_path = Path("records.csv")
    # In a table, a row without any status would inherit that of its order's first row.
    rows = [{"financial_status": "pending"} | record for record in records]
    with csv_path.open("w", newline="") as file:
        writer = csv.DictWriter(file, sorted({name for row in rows for name in row}))
        writer.writeheader()
        writer.writerows(rows)

    expected_state, _ = build_state([make_batch(kind, records)])
    # HTTP and the file readers pass on nothing that the pipeline would filter.
    assert build_state(asyncio.run(read_over_http(kind, records))) == (expected_state, 0)
    assert build_state(asyncio.run(read_path(kind, json_path))) == (expected_state, 0)
    assert build_state(asyncio.run(read_path(kind, csv_path))) == (expected_state, 0)
