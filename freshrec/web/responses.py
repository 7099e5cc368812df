"""JSON responses, and the exception that handlers raise to return an error."""

from typing import Any

import msgspec
import orjson
from aiohttp import web

from freshrec.web.models import Problem

_encode_struct = msgspec.json.Encoder().encode


class RequestError(Exception):
    """A failure that the middleware returns as a `Problem` body with the HTTP code `status`.

    `field` names the invalid parameter, header or part of the body, if there is one.
    """

    def __init__(self, status: int, message: str, field: str | None = None) -> None:
        self.status = status
        self.problem = Problem(message, field)


def make_json_response(body: msgspec.Struct | dict[str, Any], status: int = 200) -> web.Response:
    """Encode `body` as a JSON response. A dict may contain Structs."""
    if isinstance(body, msgspec.Struct):
        encoded_body = _encode_struct(body)
    else:
        encoded_body = orjson.dumps(body, default=_encode_nested_struct)
    return web.Response(body=encoded_body, status=status, content_type="application/json")


def _encode_nested_struct(struct: msgspec.Struct) -> orjson.Fragment:
    return orjson.Fragment(_encode_struct(struct))
