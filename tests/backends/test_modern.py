"""A modern backend, as clients with a handshake need it."""

import json

import pytest
from aiohttp import web

from tests.support import LEGACY, META, MODERN, RpcError, text_of, text_result
from tests.support.wire import rpc

BACKENDS = {"http": {"revision": MODERN}, "stdio": {"revision": MODERN, "transport": "stdio"}}
NEWEST = LEGACY[-1]
both_transports = pytest.mark.parametrize("backend", BACKENDS)


@both_transports
async def test_the_handshake_is_synthesised_and_each_request_carries_what_it_said(fleet, connect, backend):
    client = await connect(backend, NEWEST, name="editor", capabilities={"sampling": {}})
    assert client.initialized["serverInfo"]["name"] == backend
    assert await client.request("ping") == {}
    await client.call("echo")
    [call] = fleet[backend].ledger.requests("tools/call")
    assert call.meta[META + "clientInfo"]["name"] == "editor"
    assert call.capabilities["sampling"] == {}
    assert "elicitation" not in call.capabilities


@both_transports
async def test_set_level_applies_to_later_requests(connect, backend):
    client = await connect(backend, NEWEST)
    assert await client.request("logging/setLevel", {"level": "warning"}) == {}
    await client.call("log")
    assert [each["level"] for each in client.notified("notifications/message")] == ["warning", "error"]
    assert (await client.send("logging/setLevel", {"level": "loud"})).error.code == -32602


@pytest.mark.parametrize(
    ("arguments", "headers"),
    [
        (
            {"region": "eu", "limit": 7, "options": {"dry": False}},
            {"region": "eu", "limit": "7", "dry": "false"},
        ),
        ({"region": "a\r\nX: 1", "limit": None}, {"region": "=?base64?YQ0KWDogMQ==?="}),
        ({}, {}),
    ],
)
async def test_param_headers_are_made_for_a_client_that_never_listed_tools(
    fleet, connect, arguments, headers
):
    seen = json.loads(text_of(await (await connect("http", LEGACY[0])).call("routed", **arguments)))
    assert seen == {f"mcp-param-{name}": value for name, value in headers.items()}
    assert fleet["http"].ledger.runs == ["routed"]


async def test_param_headers_follow_a_changed_tool(fleet, connect, monkeypatch):
    server = fleet["http"]
    monkeypatch.setattr(server, "cache_hints", {"ttlMs": 60_000, "cacheScope": "private"})
    client = await connect("http", NEWEST)
    await client.call("routed", region="eu")
    renamed = {"type": "object", "properties": {"region": {"type": "string", "x-mcp-header": "Zone"}}}
    server.tool(server.tools["routed"].handler, inputSchema=renamed)
    assert json.loads(text_of(await client.call("routed", region="eu"))) == {"mcp-param-zone": "eu"}
    assert server.ledger.runs == ["routed"] * 2


async def test_a_tool_with_an_invalid_header_annotation_is_left_out(fleet, connect):
    invalid = {"type": "object", "properties": {"x": {"type": "string", "x-mcp-header": "no spaces"}}}
    fleet["http"].tool(fleet["http"].tools["echo"].handler, name="invalid", inputSchema=invalid)
    names = await (await connect("http", NEWEST)).tool_names()
    assert "echo" in names
    assert "invalid" not in names


@pytest.mark.parametrize("revision", [NEWEST, MODERN])
async def test_state_alone_and_questions_alone_are_both_retried_as_the_server_sent_them(
    fleet, connect, revision
):
    async def rounds(http, body):
        params = (body or {}).get("params", {})
        if params.get("name") != "echo":
            return None
        seen.append({key: params[key] for key in ("requestState", "inputResponses") if key in params})
        return web.json_response(rpc(id=body["id"], result=script[len(seen) - 1]))

    seen = []
    script = [
        {"resultType": "input_required", "requestState": "busy"},
        {"resultType": "input_required", "inputRequests": {"where": {"method": "roots/list"}}},
        {"resultType": "complete", **text_result("done")},
    ]
    fleet["http"].intercept = rounds
    assert text_of(await (await connect("http", revision)).call("echo")) == "done"
    assert seen == [
        {},
        {"requestState": "busy"},
        {"inputResponses": {"where": {"roots": [{"uri": "file:///kit"}]}}},
    ]


async def test_rounds_are_capped_for_a_client_that_cannot_see_them(connect):
    client = await connect("http", NEWEST)
    with pytest.raises(RpcError, match="rounds"):
        await client.call("ask", rounds=10_000)
    assert 5 < len(client.asks) <= 200


async def test_a_refusal_by_a_legacy_client_ends_the_call_with_its_reason(connect):
    async def refuse(method, params):
        raise RpcError(-1, "User rejected sampling")

    client = await connect("http", NEWEST)
    client.answer = refuse
    with pytest.raises(RpcError, match="User rejected sampling"):
        await client.call("ask", kind="sampling")
