"""Read the event log, and register a position that prevents unread entries from being trimmed."""

import secrets
from operator import itemgetter

from store.core.store import Store
from store.errors import LogTrimmedError

LOG_TRIMMED_MESSAGE = "The store's log was trimmed while this process was stalled."
_MAX_ENTRIES_PER_READ = 32
_READ_TIMEOUT_MS = 2000

EntryFields = dict[bytes, bytes]


class LogReader:
    """One reader of the log of `store`. `name` identifies it in `read_reader_positions`."""

    def __init__(self, store: Store, name: str) -> None:
        self._store = store
        self._unique_name = f"{name}/{secrets.token_hex(4)}"
        self.trimmed_position = 0  # Every shard is saved up to this position, as of the last `retain_from`.

    async def retain_from(self, position: int | None = None) -> tuple[int, int]:
        """Retain the entries after `position` (all entries if None) for 30 s, and trim unneeded ones.

        Returns the retained position and the stream time.
        """
        retained_position, stream_time, self.trimmed_position = await self._store.run_script(
            "retain", self._unique_name, "" if position is None else position
        )
        return retained_position, stream_time

    async def release(self, position: int) -> None:
        """Trim the log once more, at most up to `position`, and unregister this reader."""
        await self.retain_from(position)
        await self._store.redis.hdel(self._store.keys.readers, self._unique_name)

    async def read(self, position: int) -> list[tuple[int, EntryFields]]:
        """Return the next entries after `position` as `(position, fields)`, waiting up to 2 s for one.

        Raises `LogTrimmedError` if an entry after `position` has been trimmed.
        """
        reply = await self._store.redis.xread(
            {self._store.keys.log: position}, _MAX_ENTRIES_PER_READ, block=_READ_TIMEOUT_MS
        )
        if not reply:
            return []
        _, stream_entries = reply[0]
        entries = []
        for entry_id, fields in stream_entries:
            if int(fields[b"previous"]) != position:
                raise LogTrimmedError(LOG_TRIMMED_MESSAGE)
            position = int(entry_id.partition(b"-")[0])
            entries.append((position, fields))
        return entries


async def read_reader_positions(store: Store) -> dict[str, int]:
    """Return the position of each reader that has called `retain_from` in the last 30 s, by name."""
    reply = await store.run_script("get_readers")
    registrations = []
    for unique_name, expiring_entry in zip(reply[::2], reply[1::2], strict=True):
        name = unique_name.decode().rpartition("/")[0]
        position, expiry_time = map(int, expiring_entry.split())
        registrations.append((expiry_time, name, position))
    # Of several readers with one name, the one that was renewed last takes precedence.
    registrations.sort(key=itemgetter(0))
    return {name: position for _, name, position in registrations}
