"""The /v1 routes that compute lists on demand and ingest events."""

from collections import Counter
from collections.abc import Sequence

import msgspec
from aiohttp import web
from aiokafka.errors import KafkaError, MessageSizeTooLargeError

from freshrec.settings.app import AppSettings
from freshrec.web.models import Accepted, Cart, SimilarItems
from freshrec.web.requests import LIST_PARAMETERS, extract_field_path, parse_list_request, read_json_body
from freshrec.web.responses import RequestError, make_json_response
from freshrec.web.route_table import Access, Operation, RouteGroup, route
from recommender.ranking.similar_items import find_similar_items
from store.core.client import REDIS_ERRORS
from streams.messages.record_batch import RecordBatch, RecordKind
from streams.messages.schemas import ItemMessage, LiveItem, LiveList, PurchaseMessage
from streams.messages.timestamps import get_wall_time_ms
from streams.queries.query_batcher import ListRequest, QueryBatcher, build_ranking_query
from streams.queries.service import Service
from streams.serialization.event_parser import parse_batches
from streams.serialization.list_messages import format_stream_time
from streams.serialization.order_mapper import OrderMapper

_MAX_CONCURRENT_WRITES = 256
_SCORE_DECIMALS = 6


class ApiRoutes(RouteGroup):
    """The routes that a shop's backend calls."""

    def __init__(self, service: Service, settings: AppSettings) -> None:
        super().__init__(service, settings)
        self._query_batcher = QueryBatcher(service)
        self._order_mapper = OrderMapper(settings)
        self._active_write_count = 0

    @route(
        "GET",
        "/v1/users/{id}/recommendations",
        access=Access.READ,
        operation=Operation(
            "recommend", "A user's list, computed now.", LiveList, query_parameters=LIST_PARAMETERS
        ),
    )
    async def recommend_for_user(self, request: web.Request) -> web.Response:
        """Return the current list of the user in the path."""
        list_request = parse_list_request(request, request.match_info["id"])
        return make_json_response(await self._query_batcher.submit_request(list_request))

    @route(
        "POST",
        "/v1/recommendations",
        access=Access.READ,
        operation=Operation("recommendForCart", "A list for a cart.", LiveList, request_model=Cart),
    )
    async def recommend_for_cart(self, request: web.Request) -> web.Response:
        """Return a list for the cart in the body. Filters in the query string add to the body's."""
        cart = await read_json_body(request, Cart)
        query_options = parse_list_request(request, None)
        categories = filter(None, _to_strings(cart.category))
        list_request = ListRequest(
            user_id=None if cart.user_id is None else str(cart.user_id),
            top=cart.top or query_options.top,
            cart=_to_strings(cart.item_ids),
            exclude=(*_to_strings(cart.exclude), *query_options.exclude),
            categories=(*categories, *query_options.categories),
        )
        return make_json_response(await self._query_batcher.submit_request(list_request))

    @route(
        "GET",
        "/v1/items/{id}/similar",
        access=Access.READ,
        operation=Operation(
            "similar", "Items bought together.", SimilarItems, query_parameters=LIST_PARAMETERS
        ),
    )
    async def get_similar_items(self, request: web.Request) -> web.Response:
        """Return the items bought together with the item in the path. An unknown item has none."""
        item_id = request.match_info["id"]
        list_request = parse_list_request(request, None)
        replica = await self._service.get_current_replica()
        index = replica.index
        similar_items = []
        for source_item in index.items.get_known_indexes([item_id]):
            query = build_ranking_query(index, list_request)
            similar_items = [
                LiveItem(
                    index.items.ids[item],
                    round(score, _SCORE_DECIMALS),
                    "bought_together",
                    None if index.availability.is_banned(source_item) else item_id,
                    index.titles[item],
                    index.attributes[item],
                )
                for item, score in find_similar_items(index, source_item, query)
            ]
        body = SimilarItems(item_id, format_stream_time(index), similar_items[: list_request.top])
        return make_json_response(body)

    @route(
        "POST",
        "/v1/purchases",
        access=Access.WRITE,
        operation=Operation(
            "addPurchases", "Purchases, refunds and erasures.", Accepted, event_model=PurchaseMessage
        ),
    )
    async def add_purchases(self, request: web.Request) -> web.Response:
        """Ingest one purchase, refund or erasure, or an array of them."""
        return await self._ingest_events("purchases", request)

    @route(
        "POST",
        "/v1/items",
        access=Access.WRITE,
        operation=Operation("addItems", "Launches and changes to items.", Accepted, event_model=ItemMessage),
    )
    async def add_items(self, request: web.Request) -> web.Response:
        """Ingest one item message, or an array of them."""
        return await self._ingest_events("items", request)

    async def _ingest_events(self, kind: RecordKind, request: web.Request) -> web.Response:
        """Return 200 once the events are applied to the index, or 202 if they are only durable."""
        batch, filter_reasons = await _read_validated_batch(kind, request, self._order_mapper)
        reply = Accepted(len(batch.values), True, filter_reasons.total(), dict(filter_reasons))
        if not batch.values:
            return make_json_response(reply)
        if not self._service.accepts_events or self._active_write_count >= _MAX_CONCURRENT_WRITES:
            raise RequestError(503, "Events cannot be stored just now. Send them again.")
        self._active_write_count += 1
        try:
            reply.applied = await self._service.submit_batch(batch)
        except MessageSizeTooLargeError as error:
            raise RequestError(413, error.args[0]) from error
        except (KafkaError, *REDIS_ERRORS) as error:
            raise RequestError(503, "The events may not have been stored. Send them again.") from error
        finally:
            self._active_write_count -= 1
        return make_json_response(reply, 200 if reply.applied else 202)


async def _read_validated_batch(
    kind: RecordKind, request: web.Request, mapper: OrderMapper
) -> tuple[RecordBatch, Counter[str]]:
    """Return the body's events, unmodified, and the number of filtered records for each reason.

    One invalid event rejects them all, so no request is partly accepted. `mapper` has the pipeline's
    settings, so the pipeline filters none of the returned events.
    """
    body = await read_json_body(request, msgspec.Raw)
    is_array = bytes(body).startswith(b"[")
    raw_events = msgspec.json.decode(body, type=list[msgspec.Raw]) if is_array else [body]
    values = list(map(bytes, raw_events))
    reasons_by_offset: dict[int, str] = {}
    result = parse_batches(
        _build_batch(kind, values), mapper=mapper, on_filtered=reasons_by_offset.__setitem__
    )
    if result.rejections:
        rejection = result.rejections[0]
        array_subscript = f"[{rejection.offset}]" if is_array else ""
        field = ".".join(filter(None, [array_subscript, extract_field_path(rejection.reason)]))
        raise RequestError(400, rejection.reason, field or "body")
    stored_values = [value for offset, value in enumerate(values) if offset not in reasons_by_offset]
    return _build_batch(kind, stored_values), Counter(reasons_by_offset.values())


def _build_batch(kind: RecordKind, values: list[bytes]) -> RecordBatch:
    return RecordBatch(kind, "http", 0, values, range(len(values)), [get_wall_time_ms()] * len(values))


def _to_strings(values: Sequence[object] | str | None) -> tuple[str, ...]:
    """Normalize a body field that is a list, a single string or absent."""
    if isinstance(values, str):
        return (values,)
    return tuple(map(str, values or ()))
