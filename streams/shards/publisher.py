"""At-least-once delivery of lists.

1. Store the lists as pending. From then on, any owner of their users will deliver them.
2. Send them, and wait until each is acknowledged.
3. Clear their pending entries.

A crash or a change of owner between any two steps can duplicate a list, but cannot lose one.
"""

from collections.abc import Callable

from store.core.leases import Lease, WriteBatch
from store.core.store import Store
from store.errors import FencedError
from store.tables.lists import OutgoingList, clear_pending, read_pending, request_resend, write_pending
from streams.common.sink import Sink


class InFlightLists:
    """Lists that have started step 2 and not completed step 3. This object outlives the lease.

    They may reach the topic after the lists of a new owner. Compaction keeps the last record and not the
    highest version, so that owner must then send the current lists again.
    """

    def __init__(self) -> None:
        self.lists: list[OutgoingList] = []

    async def request_resend(self, store: Store) -> None:
        """Ask the users' current owners to resend. Call this only after the send has finished or failed."""
        if self.lists:
            await request_resend(store, self.lists)
            self.lists = []


class Publisher:
    """Stores and delivers lists under a lease. Calls must not overlap, since they share `in_flight_lists`."""

    def __init__(self, lease: Lease, sink: Sink, in_flight_lists: InFlightLists) -> None:
        self._lease = lease
        self._sink = sink
        self._in_flight_lists = in_flight_lists
        self.is_delivery_enabled = False  # Lists are only stored until `resend_pending` has completed.

    async def publish_lists(self, lists: list[OutgoingList], writes: WriteBatch) -> None:
        """Store `lists` as pending, atomically with `writes`, and deliver them if delivery is enabled."""
        # 1. Store as pending.
        write_pending(self._lease.store, writes, lists)
        await self._lease.write(writes)
        if self.is_delivery_enabled:
            await self._deliver_lists(lists)

    async def resend_pending(self, has_interactions: Callable[[str], bool]) -> None:
        """Deliver the lease's pending lists, and enable delivery. `has_interactions` takes a user id."""
        async for pending_lists in read_pending(self._lease):
            # A user with interactions but no stored list gets a new list from the next refresh, and must
            # not get a tombstone.
            lists = [
                pending
                for pending in pending_lists
                if pending.message or not has_interactions(pending.user_id)
            ]
            await self._deliver_lists(lists)
        self.is_delivery_enabled = True

    async def _deliver_lists(self, lists: list[OutgoingList]) -> None:
        if not lists:
            return
        # 2. Send, and wait for the acknowledgements.
        self._in_flight_lists.lists = lists
        await self._sink.publish_lists(lists)
        try:
            # 3. Clear. If this write passes the lease check, no other owner has published since step 1.
            await clear_pending(self._lease, lists)
        except FencedError:
            await self._in_flight_lists.request_resend(self._lease.store)
            raise
        self._in_flight_lists.lists = []
