"""The demo's event generator."""

import asyncio

from freshrec.demo import generator
from freshrec.demo.generator import ShopGenerator
from tests.support.pipeline_harness import T0


async def generate_records(seed):
    return [batch.values async for batch in ShopGenerator(seed).generate_batches(0, asyncio.Event())]


async def test_generator_output_depends_only_on_seed(monkeypatch):
    monkeypatch.setattr(generator, "get_wall_time_ms", lambda: T0 * 1000)
    records = await generate_records(seed=1)
    assert await generate_records(seed=1) == records
    assert await generate_records(seed=2) != records
