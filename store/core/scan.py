"""Iterate over a large Redis hash without blocking the server."""

from collections.abc import AsyncIterator
from typing import Any

from store.core.store import Store

_FIELDS_PER_SCAN = 2000


async def scan_hash(store: Store, key: str) -> AsyncIterator[dict[bytes, Any]]:
    """Yield the hash `key` as non-empty pages of fields and values. HSCAN may return a field twice."""
    cursor = 0
    while True:
        cursor, page = await store.redis.hscan(key, cursor, count=_FIELDS_PER_SCAN)
        if page:
            yield page
        if cursor == 0:
            return
