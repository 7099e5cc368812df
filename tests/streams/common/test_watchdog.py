"""The watchdog's detection of a stalled pipeline."""

import asyncio

import pytest

from streams.common.errors import StalledError
from tests.support.pipeline_harness import make_purchase


@pytest.mark.parametrize(
    ("sink_method", "event"), [("publish_lists", make_purchase("A", "x")), ("send_rejections", b"bad")]
)
async def test_watchdog_detects_stalled_sink(harness, monkeypatch, sink_method, event):
    async def block_forever(_messages):
        await asyncio.Event().wait()

    harness.timing.watchdog_check_period = 0.001
    monkeypatch.setattr(harness, sink_method, block_forever)
    await harness.start()
    ingest_task = asyncio.create_task(harness.ingest(event))
    with pytest.raises(StalledError, match="no progress"):
        await harness.wait_for_failure()
    ingest_task.cancel()
