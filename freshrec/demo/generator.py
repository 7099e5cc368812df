"""Generates a synthetic shop's events, with user preferences, item launches and a changing trend."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import orjson

from recommender.events import DAY, HOUR, MAX_TIME
from recommender.native.arrays import Array
from streams.messages.record_batch import RecordBatch, RecordKind
from streams.messages.timestamps import get_wall_time_ms

_PRODUCTS_BY_CATEGORY = {
    "kitchen": ["mug", "teapot", "skillet", "apron", "whisk", "bowl"],
    "garden": ["trowel", "planter", "lantern", "hammock", "hose", "bench"],
    "office": ["notebook", "pen", "lamp", "folder", "stapler", "easel"],
    "outdoors": ["tent", "flask", "rucksack", "compass", "stove", "anorak"],
    "toys": ["kite", "puzzle", "robot", "yo-yo", "train", "marbles"],
    "bath": ["towel", "soap", "robe", "mirror", "sponge", "comb"],
}
_COLOURS = ["Amber", "Blue", "Coral", "Green", "Grey", "Ivory", "Plum", "Red", "Sage", "Teal"]
_USER_COUNT = 3000
_MAX_BASKET_SIZE = 4

# The history phase.
_HISTORY_DAYS = 120
_BASKETS_PER_DAY = 100
_DAYS_PER_TREND = 15

# The live phase.
_STEPS_PER_SECOND = 20
_MEAN_BASKETS_PER_STEP = 2
_STEPS_PER_LAUNCH = 120
_STEPS_PER_STOCK_CHANGE = 80
_STEPS_PER_TREND = 600
_STEPS_PER_NEW_USER = 8

# The purchase model.
_POPULARITY_SIGMA = 0.8  # of the log-normal base popularity of items
_PREFERENCE_CONCENTRATION = 0.2  # of the Dirichlet distribution of a user's category preferences
_MIN_PREFERENCE = 1e-3
_NEW_ITEM_BOOST = 4
_NEW_ITEM_DECAY_DAYS = 15
_TREND_MULTIPLIER = 4

_NO_ITEM = -1

Event = dict[str, Any]


class _CatalogueItem(NamedTuple):
    category: str
    product: str
    colour: str


class ShopGenerator:
    """A synthetic shop whose random choices are determined by `seed`."""

    def __init__(self, seed: int) -> None:
        self._rng = np.random.default_rng(seed)
        self._catalogue = [
            _CatalogueItem(category, product, colour)
            for category, products in _PRODUCTS_BY_CATEGORY.items()
            for product in products
            for colour in _COLOURS
        ]
        item_count = len(self._catalogue)
        categories = list(_PRODUCTS_BY_CATEGORY)
        self._category_indexes = np.array([categories.index(entry.category) for entry in self._catalogue])
        self._colour_indexes = np.array([_COLOURS.index(entry.colour) for entry in self._catalogue])

        self._start_time_ms = get_wall_time_ms() - _HISTORY_DAYS * DAY
        # Items whose launch day is after the history are launched in the live phase.
        launch_days = self._rng.integers(-_HISTORY_DAYS, _HISTORY_DAYS * 4 // 3, item_count)
        self._launch_times_ms = self._start_time_ms + launch_days * DAY
        self._base_popularity = self._rng.lognormal(0, _POPULARITY_SIGMA, item_count)
        concentrations = [_PREFERENCE_CONCENTRATION] * len(categories)
        self._category_preferences = self._rng.dirichlet(concentrations, _USER_COUNT) + _MIN_PREFERENCE
        self._first_active_user = 0  # The active users are a sliding window of `_USER_COUNT` indexes.
        self._sold_out_item = _NO_ITEM

        self.titles = {
            _format_item_id(item): f"{entry.colour} {entry.product}"
            for item, entry in enumerate(self._catalogue)
        }
        self.trending_colour = _COLOURS[0]
        self.purchase_count = 0
        self.launch_count = 0
        self.last_baskets: dict[str, list[str]] = {}  # user id -> item ids

    async def generate_batches(
        self, duration_seconds: float, stop_event: asyncio.Event
    ) -> AsyncIterator[RecordBatch]:
        """Yield the history without delay, then live events for `duration_seconds` or until `stop_event`."""
        for batch in self._generate_history():
            yield batch

        deadline = time.monotonic() + duration_seconds
        is_unlaunched = self._launch_times_ms >= self._start_time_ms + _HISTORY_DAYS * DAY
        self._launch_times_ms[is_unlaunched] = MAX_TIME
        for step in count(1):
            if stop_event.is_set() or time.monotonic() >= deadline:
                return
            now_ms = get_wall_time_ms()
            if item_events := self._advance_live_step(step, now_ms):
                yield _build_batch("items", item_events, now_ms)
            basket_count = self._rng.poisson(_MEAN_BASKETS_PER_STEP)
            baskets = [self._generate_basket(now_ms) for _ in range(basket_count)]
            yield _build_batch("purchases", baskets, now_ms)
            await asyncio.sleep(1 / _STEPS_PER_SECOND)

    def _generate_history(self) -> Iterator[RecordBatch]:
        """Yield a batch of launches and a batch of purchases for each of `_HISTORY_DAYS`."""
        for day in range(_HISTORY_DAYS):
            day_start_ms = self._start_time_ms + day * DAY
            if day % _DAYS_PER_TREND == 0:
                self._choose_trending_colour()
            # Items launched before the history are announced on its first day.
            is_due = np.maximum(self._launch_times_ms, self._start_time_ms) == day_start_ms
            launches = [self._launch_item(item) for item in np.flatnonzero(is_due).tolist()]
            yield _build_batch("items", launches, day_start_ms, is_lagging=True)
            times_ms = day_start_ms + np.sort(self._rng.integers(DAY - HOUR, size=_BASKETS_PER_DAY))
            baskets = [self._generate_basket(time_ms) for time_ms in times_ms.tolist()]
            yield _build_batch("purchases", baskets, day_start_ms, is_lagging=True)

    def _advance_live_step(self, step: int, now_ms: int) -> list[Event]:
        """Apply the user, trend, launch and stock changes due at `step`, and return their item events."""
        item_events = []
        self._first_active_user = step // _STEPS_PER_NEW_USER
        if step % _STEPS_PER_TREND == 0:
            self._choose_trending_colour()
        if step % _STEPS_PER_LAUNCH == 0:
            unlaunched_items = np.flatnonzero(self._launch_times_ms == MAX_TIME)
            if len(unlaunched_items):
                item = int(self._rng.choice(unlaunched_items))
                self._launch_times_ms[item] = now_ms
                item_events.append(self._launch_item(item))
        if step % _STEPS_PER_STOCK_CHANGE == 0:
            restocked_item = self._sold_out_item
            self._sold_out_item = self._sample_items(np.ones(len(_PRODUCTS_BY_CATEGORY)), now_ms, 1)[0]
            if restocked_item != _NO_ITEM:
                item_events.append({"item_id": _format_item_id(restocked_item), "available": True})
            item_events.append({"item_id": _format_item_id(self._sold_out_item), "available": False})
        return item_events

    def _choose_trending_colour(self) -> None:
        self.trending_colour = str(self._rng.choice(_COLOURS))

    def _launch_item(self, item: int) -> Event:
        """Count the launch of `item`, and return its item event."""
        self.launch_count += 1
        item_id = _format_item_id(item)
        return {
            "item_id": item_id,
            "launched_at": int(self._launch_times_ms[item]),
            "title": self.titles[item_id],
            "categories": [self._catalogue[item].category],
        }

    def _generate_basket(self, time_ms: int) -> Event:
        """Return a purchase event at `time_ms` by a random active user."""
        user = self._first_active_user + int(self._rng.integers(_USER_COUNT))
        basket_size = int(self._rng.integers(1, _MAX_BASKET_SIZE + 1))
        items = self._sample_items(self._category_preferences[user % _USER_COUNT], time_ms, basket_size)
        user_id = f"u{user}"
        item_ids = [_format_item_id(item) for item in items]
        self.last_baskets[user_id] = item_ids
        self.purchase_count += len(items)
        return {"user_id": user_id, "item_ids": item_ids, "timestamp": time_ms}

    def _sample_items(self, category_weights: Array, time_ms: int, sample_size: int) -> list[int]:
        """Return `sample_size` distinct items that are launched and in stock at `time_ms`."""
        age_days = (time_ms - self._launch_times_ms) / DAY
        novelty = (age_days >= 0) * (1 + _NEW_ITEM_BOOST * np.exp(-age_days.clip(0) / _NEW_ITEM_DECAY_DAYS))
        is_trending = self._colour_indexes == _COLOURS.index(self.trending_colour)
        is_in_stock = np.arange(len(age_days)) != self._sold_out_item
        weights = (
            self._base_popularity
            * novelty
            * np.where(is_trending, _TREND_MULTIPLIER, 1)
            * is_in_stock
            * category_weights[self._category_indexes]
        )
        items = self._rng.choice(len(weights), sample_size, replace=False, p=weights / weights.sum())
        return list(items.tolist())


def _format_item_id(item: int) -> str:
    return f"i{item}"


def _build_batch(
    kind: RecordKind, events: list[Event], arrival_time_ms: int, *, is_lagging: bool = False
) -> RecordBatch:
    return RecordBatch(
        kind=kind,
        topic="demo",
        values=list(map(orjson.dumps, events)),
        offsets=range(len(events)),
        timestamps=[arrival_time_ms] * len(events),
        is_lagging=is_lagging,
    )
