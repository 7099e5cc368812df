"""Map records in a shop's own order format to purchase messages."""

from collections.abc import Callable, Sequence
from typing import Any

import jmespath
import msgspec

from recommender.json_codec import decode_json
from recommender.user_ids import normalize_user_id
from streams.common.mapping_settings import MappingSettings
from streams.messages.classification import GUEST_REASON
from streams.messages.record_batch import RecordKind
from streams.messages.schemas import Id, PurchaseMessage, Time
from streams.serialization.message_decoder import FilteredError, PurchaseDecoder, is_guest

# Decodes one record's value. Raises FilteredError to skip the record, or ValueError to reject it.
RecordDecoder = Callable[[bytes], Sequence[PurchaseMessage]]

ORDER_FILTER_REASON = "the filter does not hold"
_PATH_SETTINGS = ("user_path", "item_path", "time_path", "order_id_path", "order_filter", "refund_filter")


def decode_object(document: bytes) -> dict[str, Any]:
    """Return the JSON object in `document`. Raise ValueError for any other content."""
    value = decode_json(document)
    if not isinstance(value, dict):
        raise msgspec.ValidationError("Expected a JSON object")
    return value


class OrderMapper:
    """Applies the paths, filters and guest ids of MappingSettings to records."""

    def __init__(self, settings: MappingSettings) -> None:
        self._guest_ids = frozenset(map(normalize_user_id, settings.guest_ids or ()))
        self._expressions = {
            setting_name: jmespath.compile(path)
            for setting_name in _PATH_SETTINGS
            if (path := getattr(settings, setting_name))
        }

    def create_decoder(self, kind: RecordKind) -> RecordDecoder:
        """Return a decoder for one batch of purchases or orders, according to `kind`."""
        return self._decode_order if kind == "orders" else PurchaseDecoder(self._guest_ids).decode_record

    def _decode_order(self, value: bytes) -> list[PurchaseMessage]:
        """Return the order's purchase, followed by its refund if `refund_filter` matches."""
        order = decode_object(value)
        is_refunded = "refund_filter" in self._expressions and self._evaluate_path("refund_filter", order)
        is_filterable = not is_refunded and "order_filter" in self._expressions
        if is_filterable and not self._evaluate_path("order_filter", order):
            raise FilteredError(ORDER_FILTER_REASON)

        user_id = self._evaluate_path("user_path", order)
        if user_id is None or is_guest(str(user_id), self._guest_ids):
            raise FilteredError(GUEST_REASON)
        item_ids = self._evaluate_path("item_path", order)
        if not isinstance(item_ids, list):
            item_ids = [item_ids]
        item_ids = [item_id for item_id in item_ids if item_id not in (None, "")]

        user_id = _convert_value("user_path", user_id, Id)
        item_ids = _convert_value("item_path", item_ids or None, list[Id])
        timestamp = _convert_value("time_path", self._evaluate_path("time_path", order), Time)
        order_id = None
        if "order_id_path" in self._expressions:
            order_id = _convert_value("order_id_path", self._evaluate_path("order_id_path", order), Id | None)
        purchase = PurchaseMessage(user_id, item_ids=item_ids, timestamp=timestamp, order_id=order_id)
        if is_refunded:
            # The refund has the order's timestamp, so reordered or duplicate records give the same result.
            return [purchase, msgspec.structs.replace(purchase, type="refund")]
        return [purchase]

    def _evaluate_path(self, setting_name: str, order: dict[str, Any]) -> Any:
        try:
            return self._expressions[setting_name].search(order)
        except (jmespath.exceptions.JMESPathError, TypeError, ArithmeticError) as error:
            raise msgspec.ValidationError(f"{setting_name} failed: {error}") from None


def _convert_value(setting_name: str, value: Any, expected_type: Any) -> Any:
    """Return `value` as `expected_type`, or raise a ValidationError that names `setting_name`."""
    try:
        return msgspec.convert(value, expected_type)
    except msgspec.ValidationError as error:
        problem = "found nothing" if value is None else f"is wrong: {error}"
        raise msgspec.ValidationError(f"{setting_name} {problem}") from None
