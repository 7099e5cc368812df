"""Parse and validate a request's query string and body. Each error names the invalid field."""

import asyncio
import codecs
import re

import msgspec
from aiohttp import web

from freshrec.web.models import MAX_TOP, Top
from freshrec.web.responses import RequestError
from freshrec.web.route_table import QueryParameter
from streams.queries.query_batcher import ListRequest
from streams.serialization.nesting import NestingError, check_nesting

_BODY_TIMEOUT_SECONDS = 30.0
_MAX_ERROR_LENGTH = 500
_MAX_TOP_DIGITS = len(str(MAX_TOP))
# The two ways in which msgspec's errors name a field: by JSON path, or as a missing or unknown key.
_FIELD_PATTERN = re.compile(r"at `\$\.?(.*)`$|(?:missing required|unknown) field `(\w+)`")

_STRING_ARRAY_SCHEMA = {"type": "array", "items": {"type": "string"}}
LIST_PARAMETERS = (
    QueryParameter("top", msgspec.json.schema(Top), "How many items. By default, the `top` setting."),
    QueryParameter("category", _STRING_ARRAY_SCHEMA, "Only items in any of these."),
    QueryParameter("exclude", _STRING_ARRAY_SCHEMA, "Item ids to leave out."),
)
_LIST_PARAMETER_NAMES = tuple(parameter.name for parameter in LIST_PARAMETERS)


def parse_list_request(request: web.Request, user_id: str | None) -> ListRequest:
    """Build the request for `user_id`'s list from the `LIST_PARAMETERS` in the query string."""
    if not request.query_string:
        return ListRequest(user_id)
    check_query_parameters(request, _LIST_PARAMETER_NAMES)
    query = request.query
    return ListRequest(
        user_id,
        top=_parse_top(query.get("top", "")),
        exclude=tuple(filter(None, query.getall("exclude", ()))),
        categories=tuple(filter(None, query.getall("category", ()))),
    )


def check_query_parameters(request: web.Request, allowed_names: tuple[str, ...]) -> None:
    """Raise a 400 `RequestError` if the query string has a parameter that is not in `allowed_names`."""
    if unknown_names := request.query.keys() - allowed_names:
        # The name may contain lone surrogates, which JSON cannot encode.
        field = min(unknown_names).encode(errors="replace").decode()
        raise RequestError(400, f"The parameters are: {', '.join(allowed_names)}.", field)


async def read_json_body[Model](request: web.Request, model: type[Model]) -> Model:
    """Decode the body as `model`. Raise `RequestError` if it is compressed, invalid or times out."""
    if request.headers.get("Content-Encoding", "identity") != "identity":
        raise RequestError(415, "Send the body uncompressed.", "Content-Encoding")
    try:
        async with asyncio.timeout(_BODY_TIMEOUT_SECONDS):
            body = await request.read()
        check_nesting(body, envelope_depth=1)  # The body may be an array of events.
        return msgspec.json.decode(body.removeprefix(codecs.BOM_UTF8), type=model)
    except TimeoutError:
        raise RequestError(408, "The body did not arrive in time.", "body") from None
    except (msgspec.DecodeError, UnicodeDecodeError, NestingError) as error:
        message = str(error)
        raise RequestError(400, message[:_MAX_ERROR_LENGTH], extract_field_path(message) or "body") from None


def extract_field_path(error_message: str) -> str:
    """Return the path of the field that msgspec's `error_message` names, or "" if it names none."""
    match = _FIELD_PATTERN.search(error_message)
    if match is None:
        return ""
    return match[1] or match[2] or ""


def _parse_top(text: str) -> int | None:
    if not text:
        return None
    # The length is checked first, because int() raises ValueError on thousands of digits.
    if not (text.isdecimal() and len(text) <= _MAX_TOP_DIGITS and 1 <= int(text) <= MAX_TOP):
        raise RequestError(400, f"top must be a whole number from 1 to {MAX_TOP}.", "top")
    return int(text)
