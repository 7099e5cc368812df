"""The live terminal view of the demo."""

from collections import deque
from typing import Self

import msgspec
from rich.console import Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from freshrec.demo.generator import ShopGenerator
from store.tables.lists import OutgoingList
from store.tables.notifications import UserMessage
from streams.common.metrics import Metrics
from streams.messages.schemas import ListMessage, Rejection

_MAX_LISTS_SHOWN = 7
_MAX_ITEMS_SHOWN = 4
_REFRESHES_PER_SECOND = 4


class DemoView:
    """A pipeline `Sink` that shows recent lists, `metrics` and `dashboard_url` while its context is open."""

    def __init__(self, generator: ShopGenerator, metrics: Metrics, dashboard_url: str) -> None:
        self._generator = generator
        self._metrics = metrics
        self._dashboard_url = dashboard_url
        self._recent_lists: deque[ListMessage] = deque(maxlen=_MAX_LISTS_SHOWN)
        self._display = Live(get_renderable=self._render_screen, refresh_per_second=_REFRESHES_PER_SECOND)

    def __enter__(self) -> Self:
        console = self._display.console
        console.print("This shop is generated: its customers, items and purchases are all made up.")
        console.print(f"The dashboard is at {self._dashboard_url}/ until this ends. Ctrl-C ends it.")
        self._display.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._display.stop()
        self._display.console.print("\nNow try your own purchases: freshrec run FILE")

    async def publish_lists(self, lists: list[OutgoingList]) -> None:
        """Show the first of `lists`, as a sample of the batch."""
        if lists and lists[0].message:
            self._recent_lists.append(msgspec.json.decode(lists[0].message, type=ListMessage))

    async def send_notifications(self, notices: list[UserMessage]) -> None:
        """Do nothing: the metrics count notifications, and the dashboard shows them."""

    async def send_rejections(self, rejections: list[Rejection]) -> None:
        """Do nothing: the metrics count rejections, and the dashboard shows them."""

    def _render_screen(self) -> Group:
        generator = self._generator
        metrics = self._metrics
        table = Table("User", "Last bought", "Their list begins", expand=True, caption="* new on the list")
        # Iterate over a copy: Rich calls this from its refresh thread while the event loop appends.
        for message in list(self._recent_lists):
            last_item_id = generator.last_baskets[message.user_id][0]
            table.add_row(message.user_id, generator.titles[last_item_id], self._render_items(message))
        return Group(
            f"In fashion: {generator.trending_colour.lower()}.",
            f"{generator.purchase_count:,} purchases and {generator.launch_count:,} launches in, "
            f"{metrics.rejection_counts.total():,} rejected.",
            f"{metrics.list_count:,} lists out, {metrics.notification_count:,} notifications.",
            table,
        )

    def _render_items(self, message: ListMessage) -> Text:
        """Return the titles of the first items in `message`, with the newly added ones highlighted."""
        labels = []
        for item in message.items[:_MAX_ITEMS_SHOWN]:
            title = self._generator.titles[item.item_id]
            labels.append(Text(f"{title}*", "bold green") if item.item_id in message.added else Text(title))
        return Text(", ").join(labels)
