"""Decode purchase and item records, in any spelling that a file may use, to canonical messages.

A canonical record takes one typed decoding step. Any other fails it, and is interpreted field by field.
"""

from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Raw, Struct

from recommender.events import DAY, MIN_VALID_TIME
from recommender.user_ids import normalize_user_id
from streams.messages.classification import (
    FILTER_REASONS,
    GUEST_REASON,
    Action,
    classify_record,
    parse_event_type,
)
from streams.messages.field_aliases import (
    GENERIC_TIME_ALIASES,
    ITEM_ALIASES,
    PURCHASE_ALIASES,
    TIME_ALIASES,
    is_event_name,
    normalize_name,
)
from streams.messages.field_values import (
    AMOUNT_DECIMALS,
    GUEST_MARKERS,
    NULL_MARKERS,
    get_unit_count,
    is_time_set,
    limit_value,
    parse_boolean,
    parse_number,
)
from streams.messages.schemas import MAX_QUANTITY, MAX_VALUE, Id, ItemMessage, PurchaseMessage, Time
from streams.messages.timestamps import get_wall_time_ms, parse_time

_MAX_IGNORED_FIELDS = 64
_MAX_IGNORED_NAME_LENGTH = 100  # characters
_ID_FIELDS = ("user_id", "item_id", "item_ids")

_RawFields = dict[str, Raw]


class FilteredError(Exception):
    """The record is valid, but is not an event to store. It is counted, and not rejected."""


class _CanonicalPurchase(PurchaseMessage, forbid_unknown_fields=True):
    """A purchase message that needs no interpretation."""

    quantity: Annotated[float, Meta(gt=0, le=MAX_QUANTITY)] | None = None
    value: Annotated[float, Meta(ge=-MAX_VALUE, le=MAX_VALUE)] | None = None


class _ValidatedFields(Struct, gc=False):
    """The fields of a purchase record in which a wrong value rejects it."""

    user_id: Id
    item_id: Id | None = None
    item_ids: list[Id] | None = None
    timestamp: Time | None = None
    type: str | None = None


class _CanonicalItem(ItemMessage, forbid_unknown_fields=True):
    """An item message that needs no interpretation."""


class _ItemWithUntypedFlags(ItemMessage):
    """An item message whose flags have yet to be interpreted."""

    available: Any = None
    recommendable: Any = None


class _AliasIndex(dict[str, list[tuple[int, str]]]):
    """Maps a normalized field name to the (precedence, role) pairs that it matches. The lowest wins."""

    def __init__(self, aliases_by_role: dict[str, str]) -> None:
        for role, aliases in aliases_by_role.items():
            for precedence, alias in enumerate(aliases.split()):
                self.setdefault(alias, []).append((precedence, role))

    def match_names(self, names: Collection[str]) -> list[tuple[str, str]]:
        """Return the (role, name) pairs of `names`, in order of precedence."""
        matches = [
            (precedence, role, name)
            for name in names
            for precedence, role in self.get(normalize_name(name), ())
        ]
        return [(role, name) for _, role, name in sorted(matches)]


_PURCHASE_ALIAS_INDEX = _AliasIndex({"time": TIME_ALIASES, **PURCHASE_ALIASES})
_ITEM_ALIAS_INDEX = _AliasIndex(ITEM_ALIASES)
_decode_raw_fields = msgspec.json.Decoder(_RawFields).decode
_decode_string = msgspec.json.Decoder(str).decode
_decode_validated_fields = msgspec.json.Decoder(_ValidatedFields).decode
_decode_canonical_item = msgspec.json.Decoder(_CanonicalItem).decode
_decode_item_with_untyped_flags = msgspec.json.Decoder(_ItemWithUntypedFlags).decode


def is_guest(user_id: str, guest_ids: Collection[str]) -> bool:
    """Return whether `user_id` is a guest marker, or is among the normalized `guest_ids`."""
    return user_id.lower() in GUEST_MARKERS or normalize_user_id(user_id) in guest_ids


class PurchaseDecoder:
    """Decodes the records of one batch, and caches their field names. `guest_ids` must be normalized."""

    def __init__(self, guest_ids: Collection[str] = ()) -> None:
        self._guest_ids = guest_ids
        self._lower_case_guest_ids = GUEST_MARKERS.union(map(str.lower, guest_ids))
        self._ignored_names: frozenset[str] = frozenset()
        self._decode_canonical = _create_canonical_decoder(self._ignored_names).decode
        self._matches_by_names: dict[tuple[str, ...], list[tuple[str, str]]] = {}

    def decode_record(self, value: bytes) -> Sequence[PurchaseMessage]:
        """Return the messages in `value`. Raise FilteredError to skip it, ValueError to reject it."""
        try:
            message = self._decode_canonical(value)
        except ValueError:
            return self._interpret_record(value)
        if str(message.user_id).lower() in self._lower_case_guest_ids:
            return self._interpret_record(value)
        return (message,)

    def _interpret_record(self, value: bytes) -> Sequence[PurchaseMessage]:
        fields = _decode_raw_fields(value)
        texts: dict[str, str] = {}  # by role
        type_texts: dict[str, str] = {}  # by field name
        required_time_text = None  # An unreadable value in such a field rejects the record.
        for role, name in self._match_names(tuple(fields)):
            if (text := _get_text(fields[name])) is None:
                continue
            if role == "type":
                type_texts[name] = text
            else:
                if role == "time" and role not in texts and normalize_name(name) not in GENERIC_TIME_ALIASES:
                    required_time_text = text
                texts.setdefault(role, text)

        event_type = _select_event_type(type_texts)
        quantity = _parse_number_field(texts, "quantity")
        order_id = texts.get("order")
        has_cancellation_time = "cancelled_at" in texts and is_time_set(texts["cancelled_at"])
        time = _parse_time_fields(texts)
        action = classify_record(
            event_type=event_type,
            status=texts.get("status"),
            payment_status=texts.get("payment_status"),
            has_cancellation_time=has_cancellation_time,
            quantity=quantity,
            has_order_id=order_id is not None,
            is_at_midnight=time is not None and time % DAY == 0,
        )
        if action in FILTER_REASONS:
            raise FilteredError(FILTER_REASONS[action])
        if action != Action.ERASE and bytes(fields.get("user_id", b"")) in (b"null", b'""'):
            raise FilteredError(GUEST_REASON)
        validated = _decode_validated_fields(value)
        if action == Action.ERASE:  # Another time field, such as `created_at`, must not limit an erasure.
            return (PurchaseMessage(validated.user_id, timestamp=validated.timestamp, type="erase"),)
        if is_guest(str(validated.user_id), self._guest_ids):
            raise FilteredError(GUEST_REASON)

        item_count = len(validated.item_ids or ()) + (validated.item_id is not None)
        unit_count = get_unit_count(quantity)
        purchase = PurchaseMessage(
            user_id=validated.user_id,
            item_id=validated.item_id,
            item_ids=validated.item_ids,
            timestamp=(time or required_time_text) if validated.timestamp is None else validated.timestamp,
            order_id=order_id,
            quantity=unit_count,
            value=_compute_value(texts, (unit_count or 1) * item_count),
        )
        return _apply_action(action, purchase, has_items=item_count > 0)

    def _match_names(self, names: tuple[str, ...]) -> list[tuple[str, str]]:
        """Return the (role, name) pairs of `names`, and let canonical records have the names with no role."""
        if (matches := self._matches_by_names.get(names)) is not None:
            return matches
        matches = self._matches_by_names[names] = _PURCHASE_ALIAS_INDEX.match_names(names)
        unknown_names = set(names).difference(_ID_FIELDS, (name for _, name in matches))
        ignored_names = self._ignored_names.union(
            name
            for name in unknown_names
            # msgspec cannot declare a field whose name needs escaping.
            if len(name) <= _MAX_IGNORED_NAME_LENGTH and name.isprintable() and not {'"', "\\"} & set(name)
        )
        if len(self._ignored_names) < len(ignored_names) <= _MAX_IGNORED_FIELDS:
            self._ignored_names = ignored_names
            self._decode_canonical = _create_canonical_decoder(ignored_names).decode
        return matches


def decode_item(value: bytes) -> ItemMessage:
    """Return the item message in the JSON `value`. Raise ValueError to reject it."""
    with suppress(msgspec.ValidationError):
        return _decode_canonical_item(value)
    message = _decode_item_with_untyped_flags(value)
    fields = _decode_raw_fields(value)
    flags: dict[str, bool] = {}
    for role, name in _ITEM_ALIAS_INDEX.match_names(fields):
        text = _get_text(fields[name])
        is_container = name == role and isinstance(getattr(message, role), list | dict)
        if role in flags or (text is None and not is_container):
            continue
        flag = parse_boolean(text or "")
        if flag is None:
            raise msgspec.ValidationError(f"Expected true, false, yes, no or a number - at `$.{name}`")
        flags[role] = flag
    message.available = flags.get("available")
    message.recommendable = flags.get("recommendable")
    return message


@lru_cache(maxsize=256)
def _create_canonical_decoder(ignored_names: frozenset[str]) -> msgspec.json.Decoder[PurchaseMessage]:
    """Return a decoder of canonical purchase records that may also have the fields `ignored_names`."""
    names_by_attribute = {f"ignored_{index}": name for index, name in enumerate(ignored_names)}
    struct_type = msgspec.defstruct(
        "Purchase",
        [(attribute, Raw, Raw()) for attribute in names_by_attribute],
        bases=(_CanonicalPurchase,),
        rename=names_by_attribute,
    )
    return msgspec.json.Decoder(struct_type)


def _get_text(field: Raw) -> str | None:
    """Return `field` as a table's cell would hold it, or None if it is null, an array or an object."""
    encoded = bytes(field)
    if encoded.startswith((b"[", b"{")):
        return None
    try:
        text = _decode_string(encoded).strip() if encoded.startswith(b'"') else encoded.decode()
    except ValueError:
        return None
    return None if text.lower() in NULL_MARKERS else text


def _select_event_type(texts_by_name: dict[str, str]) -> str | None:
    """Return the event type among a record's type fields, `texts_by_name`, which are in order of precedence.

    Raise ValidationError if the only candidate is an unknown `type`.
    """
    message_type = texts_by_name.get("type")
    if message_type in (Action.REFUND, Action.CANCELLATION, Action.ERASE):
        return message_type
    for text in texts_by_name.values():
        if parse_event_type(text):
            return text
    for name, text in texts_by_name.items():
        if is_event_name(name):
            return text
    if message_type is not None:
        raise msgspec.ValidationError(f"Invalid enum value {message_type!r:.40} - at `$.type`")
    return None


def _parse_number_field(texts: dict[str, str], role: str) -> float | None:
    return parse_number(texts[role]) if role in texts else None


def _parse_time_fields(texts: dict[str, str]) -> int | None:
    """Return the time in `texts`, by role, in Unix milliseconds, or None if it is absent or not valid."""
    text = texts.get("time")
    if text is None:
        return None
    if ":" not in text and "-" in text and ":" in texts.get("time_of_day", ""):
        text = f"{text}T{texts['time_of_day']}"
    try:
        time = parse_time(text)
    except ValueError:
        return None
    return time if MIN_VALID_TIME <= time <= get_wall_time_ms() + DAY else None


def _compute_value(texts: dict[str, str], total_unit_count: float) -> float | None:
    """Return the value in `texts`, by role, or else the unit price times `total_unit_count`."""
    value = _parse_number_field(texts, "value")
    if value is None and (unit_price := _parse_number_field(texts, "unit_price")) is not None:
        value = round(unit_price * total_unit_count, AMOUNT_DECIMALS)
    return limit_value(value)


def _apply_action(action: Action, purchase: PurchaseMessage, *, has_items: bool) -> Sequence[PurchaseMessage]:
    """Return the messages of a record that has `action` and the fields of `purchase`."""
    replace = msgspec.structs.replace
    match action:
        case Action.PURCHASE:
            return (purchase,)
        case Action.CANCELLATION:
            return (replace(purchase, type="cancellation"),)
        case Action.CREDIT_NOTE:
            return (replace(purchase, type="refund", order_id=None),)
        case Action.RETURNED_PURCHASE if has_items and (purchase.order_id or purchase.timestamp):
            # The purchase merges with its stored copy, if any, so the refund cannot take an earlier one.
            return purchase, replace(purchase, type="refund")
        case _:
            return (replace(purchase, type="refund"),)
