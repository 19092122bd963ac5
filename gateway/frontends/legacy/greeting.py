"""The handshake, made from the client's `initialize` and the route's `server/discover` result."""

from typing import Any

from gateway.exchange import Client, Result
from gateway.exchange.caller import GATEWAY_CLIENT
from gateway.protocol import codec, names, results, revisions
from gateway.protocol.codec import Fields
from gateway.protocol.errors import InvalidParams
from gateway.protocol.revisions import Revision
from gateway.telemetry import metrics

_TASKS: dict[str, Any] = {"list": {}, "cancel": {}, "requests": {"tools": {"call": {}}}}


def read_client(params: Fields) -> Client:
    asked = codec.text(params.get("protocolVersion"))
    if asked is None:
        raise InvalidParams("initialize needs 'protocolVersion', a string")
    revision = revisions.LEGACY.get(asked, revisions.LATEST_LEGACY)
    client = Client.describe(
        revision, bytes(params.get("clientInfo", b"{}")), bytes(params.get("capabilities", b"{}"))
    )
    metrics.NEGOTIATIONS.labels("client", metrics.version_label(asked), revision.name).inc()
    return client


def task_support(discovered: Result) -> str:
    """How the route offers tasks: "none"; "by_tool", as definitions say; or "by_call", as it then decides."""
    capabilities = codec.fields(discovered.fields.get("capabilities")) or {}
    if names.TASKS_EXTENSION not in (codec.fields(capabilities.get("extensions")) or {}):
        return "none"
    return "by_tool" if "tasks" in capabilities else "by_call"


def initialize_result(discovered: Result, revision: Revision) -> dict[str, Any]:
    offered = codec.fields(discovered.fields.get("capabilities")) or {}
    capabilities: dict[str, Any] = dict(codec.without(offered, "tasks", "extensions"))
    if extensions := codec.without(codec.fields(offered.get("extensions")) or {}, names.TASKS_EXTENSION):
        capabilities["extensions"] = extensions
    if revision.core_tasks and task_support(discovered) != "none":
        capabilities["tasks"] = _TASKS
    server_info = discovered.server_info or results.meta_value(discovered.fields, names.SERVER_INFO)
    return {
        **codec.without(results.without_meta(discovered.fields, names.SERVER_INFO), "supportedVersions"),
        "protocolVersion": revision.name,
        "capabilities": capabilities,
        "serverInfo": server_info or GATEWAY_CLIENT.info,
    }
