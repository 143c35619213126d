"""The table of the API's calls, and its OpenAPI description."""

import inspect
import re
import typing
from collections import defaultdict
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import msgspec
from starlette.responses import Response

from tailrace._version import __version__
from tailrace.broker.json_records import RecordLine
from tailrace.broker.web import admin, queues, records, summaries
from tailrace.broker.web.call import ApiCall
from tailrace.broker.web.failures import ErrorBody


class Operation(NamedTuple):
    """The handler's docstring is its summary, and its return type is its answer."""

    method: str
    path: str
    handler: Callable[[ApiCall], Awaitable[object]]
    query: type | None = None
    body: type | None = None

    @property
    def answer(self) -> Any:
        returned = typing.get_type_hints(self.handler)["return"]
        return next(
            each for each in typing.get_args(returned) or [returned] if each is not Response
        )


_TOPIC, _GROUP, _QUEUE = "/v1/topics/{topic}", "/v1/groups/{group}", "/v1/queues/{topic}/{group}"
OPERATIONS = (
    Operation("POST", f"{_TOPIC}/records", records.send, records.SendQuery, RecordLine),
    Operation("GET", f"{_TOPIC}/records", records.read, records.ReadQuery),
    Operation("DELETE", f"{_TOPIC}/records", admin.delete_records, admin.TrimQuery),
    Operation("GET", "/v1/topics", admin.list_topics),
    Operation("POST", "/v1/topics", admin.create_topic, body=admin.NewTopic),
    Operation("GET", _TOPIC, admin.describe_topic, admin.TopicQuery),
    Operation("PATCH", _TOPIC, admin.alter_topic, body=admin.TopicChanges),
    Operation("DELETE", _TOPIC, admin.delete_topic),
    Operation("POST", f"{_TOPIC}/compact", admin.compact),
    Operation("GET", "/v1/groups", admin.list_groups),
    Operation("GET", _GROUP, admin.describe_group),
    Operation("GET", f"{_GROUP}/summary", summaries.group, summaries.SummaryQuery),
    Operation("DELETE", _GROUP, admin.delete_group),
    Operation("POST", f"{_GROUP}/reset", admin.reset_group, body=admin.ResetBody),
    Operation("GET", "/v1/queues", queues.list_queues),
    Operation("GET", _QUEUE, queues.describe),
    Operation("GET", f"{_QUEUE}/summary", summaries.queue),
    Operation("DELETE", _QUEUE, queues.delete),
    Operation("POST", f"{_QUEUE}/take", queues.take, body=queues.TakeBody),
    Operation("POST", f"{_QUEUE}/ack", queues.ack, body=queues.JobIds),
    Operation("POST", f"{_QUEUE}/retry", queues.retry, body=queues.RetryBody),
    Operation("POST", f"{_QUEUE}/reject", queues.reject, body=queues.RejectBody),
    Operation("POST", f"{_QUEUE}/renew", queues.renew, body=queues.JobIds),
    Operation("GET", f"{_QUEUE}/dead", queues.dead_letters, queues.LettersQuery),
    Operation("POST", f"{_QUEUE}/redrive", queues.redrive, body=queues.RedriveBody),
    Operation("POST", f"{_QUEUE}/purge", queues.purge),
    Operation("GET", "/v1/cluster", admin.describe_cluster),
    Operation("GET", "/v1/cluster/activity", admin.activity),
)
_JSON = "application/json"


def _parameters(operation: Operation) -> list[dict[str, Any]]:
    found = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        for name in re.findall(r"{(\w+)}", operation.path)
    ]
    if operation.query:
        (query,) = msgspec.json.schema_components([operation.query])[1].values()
        for name, schema in query["properties"].items():
            schema = next(
                each for each in schema.get("anyOf", [schema]) if each != {"type": "null"}
            )
            found.append(
                {
                    "name": name,
                    "in": "query",
                    "required": name in query["required"],
                    "schema": schema,
                }
            )
    return found


def openapi() -> dict[str, Any]:
    types = [
        ErrorBody,
        *dict.fromkeys(t for each in OPERATIONS for t in (each.body, each.answer) if t),
    ]
    listed, components = msgspec.json.schema_components(
        types, ref_template="#/components/schemas/{name}"
    )
    content = {kind: {"schema": schema} for kind, schema in zip(types, listed, strict=True)}
    paths = defaultdict[str, dict[str, Any]](dict)
    for each in OPERATIONS:
        answers, bodies = (
            {_JSON: content[each.answer]},
            {_JSON: content[each.body]} if each.body else {},
        )
        if each.handler is records.read:
            answers[records.EVENTS] = {"schema": {"type": "string"}}
        elif each.handler is records.send:
            bodies = {"application/octet-stream": {}, records.NDJSON: content[RecordLine]}
        paths[each.path][each.method.lower()] = {
            "operationId": f"{each.handler.__module__.rpartition('.')[2]}_{each.handler.__name__}",
            "summary": inspect.getdoc(each.handler),
            "parameters": _parameters(each),
            "responses": {
                "200": {"description": "Success", "content": answers},
                "default": {"description": "An error", "content": {_JSON: content[ErrorBody]}},
            },
        } | ({"requestBody": {"content": bodies}} if bodies else {})
    return {
        "openapi": "3.1.0",
        "info": {"title": "Tailrace", "version": __version__},
        "paths": paths,
        "components": {
            "schemas": components,
            "securitySchemes": {"password": {"type": "http", "scheme": "basic"}},
        },
        "security": [{}, {"password": []}],
    }
