"""Generate the OpenAPI document from the route declarations."""

from collections.abc import Iterable
from importlib.metadata import version
from typing import Any

import msgspec

from freshrec.web.models import Problem
from freshrec.web.route_table import Access, JsonSchema, Operation, Route
from freshrec.web.specs.asyncapi import SCHEMA_REF_TEMPLATE

_ERROR_DESCRIPTIONS = {
    "400": "A parameter or the body is wrong.",
    "401": "The token is missing or wrong.",
    "403": "The token may not do this, or the request came from a page of another origin.",
    "503": "The index has not caught up, or events cannot be stored just now.",
    "default": "Another failure.",
}


def build_openapi_document(routes: Iterable[Route]) -> dict[str, Any]:
    """Return the OpenAPI 3.1 document of those `routes` that have an `operation`."""
    paths: dict[str, dict[str, Any]] = {}
    operations = []
    for route in dict.fromkeys(routes):  # A route table repeats a GET route for HEAD.
        if route.operation is not None:
            path_item = paths.setdefault(route.path, {})
            path_item[route.method.lower()] = _describe_operation(route, route.operation)
            operations.append(route.operation)
    _, schemas = msgspec.json.schema_components(_collect_models(operations), ref_template=SCHEMA_REF_TEMPLATE)
    error_responses = {
        status: {"description": description, "content": _describe_content(Problem)}
        for status, description in _ERROR_DESCRIPTIONS.items()
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "freshrec", "version": version("freshrec")},
        "security": [{"token": []}, {}],  # The empty requirement describes a server that has no token.
        "paths": paths,
        "components": {
            "schemas": schemas,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
            "responses": error_responses,
        },
    }


def _collect_models(operations: list[Operation]) -> list[type]:
    """Return the distinct models of `operations` in document order: HTTP bodies, `Problem`, then events."""
    body_models = []
    event_models = []
    for operation in operations:
        if operation.request_model is not None:
            body_models.append(operation.request_model)
        if isinstance(operation.response, type):
            body_models.append(operation.response)
        if operation.event_model is not None:
            event_models.append(operation.event_model)
    return list(dict.fromkeys([*body_models, Problem, *event_models]))


def _describe_operation(route: Route, operation: Operation) -> dict[str, Any]:
    response_content = _describe_content(operation.response)
    responses: dict[str, Any] = {"200": {"description": operation.summary, "content": response_content}}
    for status in _ERROR_DESCRIPTIONS:
        responses[status] = {"$ref": f"#/components/responses/{status}"}
    description = {
        "operationId": operation.operation_id,
        "summary": operation.summary,
        "parameters": _describe_parameters(route, operation),
        "responses": responses,
    }
    if operation.request_model is not None:
        description["requestBody"] = {"required": True, "content": _describe_content(operation.request_model)}
    if operation.event_model is not None:
        event_schema = _make_reference(operation.event_model)
        body_schema = {"oneOf": [event_schema, {"type": "array", "items": event_schema}]}
        description["requestBody"] = {"required": True, "content": _describe_content(body_schema)}
        responses["202"] = {"description": "Durable, but not applied yet.", "content": response_content}
    if route.access is Access.PUBLIC:
        description["security"] = []
    return description


def _describe_parameters(route: Route, operation: Operation) -> list[dict[str, Any]]:
    parameters: list[dict[str, Any]] = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string", "minLength": 1}}
        for name in route.path_parameters
    ]
    for name, schema, description in operation.query_parameters:
        parameters.append({"name": name, "in": "query", "schema": schema, "description": description})
    return parameters


def _describe_content(body: type | JsonSchema | str) -> dict[str, Any]:
    """Return the `content` object for `body`, which is a model, a JSON Schema or a media type."""
    if isinstance(body, str):
        return {body: {}}
    schema = _make_reference(body) if isinstance(body, type) else body
    return {"application/json": {"schema": schema}}


def _make_reference(model: type) -> JsonSchema:
    return {"$ref": SCHEMA_REF_TEMPLATE.format(name=model.__name__)}
