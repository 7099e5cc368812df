"""`freshrec schema`: print a machine-readable specification."""

from typing import Annotated, Literal

import orjson
import typer

from freshrec.cli.options import TOPIC_SETTINGS, with_settings
from freshrec.console.terminal import print_lines
from freshrec.settings.app import AppSettings

SchemaName = Literal[
    "asyncapi", "openapi", "purchases", "items", "recommendations", "notifications", "rejected"
]


@with_settings(*TOPIC_SETTINGS)
def schema(
    settings: AppSettings,
    name: Annotated[SchemaName, typer.Argument(help="A document, or a topic for its JSON Schema.")],
) -> None:
    """Print the AsyncAPI or OpenAPI document, or a message's JSON Schema."""
    from freshrec.web.specs.asyncapi import build_asyncapi_document, build_json_schema

    if name == "openapi":
        from freshrec.web.application import get_all_routes
        from freshrec.web.specs.openapi import build_openapi_document

        document = build_openapi_document(get_all_routes())
    elif name == "asyncapi":
        document = build_asyncapi_document(settings)
    else:
        document = build_json_schema(name)
    print_lines([orjson.dumps(document, option=orjson.OPT_INDENT_2)])
