"""The probe against scripted servers, each with one trait, and against things that are no MCP server."""

import asyncio
import sys

import pytest
import yaml
from aiohttp import web

from gateway.config import BackendSettings
from gateway.probe import survey
from tests.support import LEGACY, MODERN, RpcError, eventually
from tests.support.cli import eragate
from tests.support.services import free_port


async def probe(server, **settings):
    return await survey.probe(BackendSettings(**server.backend(**settings)))


def agreed(found):
    return [offer.revision for offer in found.revisions if offer.agreed]


@pytest.mark.parametrize(
    ("transport", "sessions"), [("http", "header"), ("sse", "stream"), ("stdio", "process")]
)
async def test_each_revision_is_tried_no_tool_runs_and_no_session_is_left(lab, transport, sessions):
    server = await lab.server("2025-03-26", transport, page_size=4)
    found = await probe(server)

    assert (found.era, found.transport, found.sessions) == ("legacy", transport, sessions)
    assert agreed(found) == ["2025-03-26", "2024-11-05"]
    assert found.revisions[1].detail == "countered with 2025-03-26"
    assert (found.lists[0].method, found.lists[0].items) == ("tools/list", len(server.tools))
    assert {use.feature for use in found.deprecated} == {"logging"} | (
        {"http+sse"} if transport == "sse" else set()
    )
    assert found.quirks == {}
    assert not server.ledger.requests("tools/call")
    await eventually(lambda: not server.sessions)


@pytest.mark.parametrize("transport", ["http", "stdio"])
async def test_a_modern_server_shows_its_cache_hints(lab, transport):
    server = await lab.server(MODERN, transport, cache_hints={"ttlMs": 5000, "cacheScope": "public"})
    found = await probe(server)
    assert (found.era, agreed(found), found.sessions, found.quirks) == ("modern", [MODERN], "none", {})
    assert {(listing.ttl_ms, listing.cache_scope) for listing in found.lists} == {(5000, "public")}


async def test_a_server_that_agrees_to_anything_is_found_out(lab):
    server = await lab.server()
    initialize = server.handlers["initialize"]

    async def echo(request):
        return {**await initialize(request), "protocolVersion": request.params["protocolVersion"]}

    server.handlers["initialize"] = echo
    assert list((await probe(server)).quirks) == ["echoes_any_version"]
    assert not server.sessions


async def test_a_revision_that_is_agreed_to_and_then_refused_does_not_count(lab):
    server = await lab.server()

    async def refuse(http, body):
        is_new = http.headers.get("MCP-Protocol-Version") == LEGACY[-1]
        return web.Response(status=400) if is_new and http.method == "POST" else None

    server.intercept = refuse
    found = await probe(server)
    assert agreed(found) == ["2025-06-18", "2025-03-26", "2024-11-05"]
    assert found.revisions[1].detail.startswith("agreed to 2025-11-25, then rejected")
    assert not server.sessions


async def test_a_server_that_refuses_instead_of_countering(lab):
    server = await lab.server(LEGACY[0], "sse")
    initialize = server.handlers["initialize"]

    async def strict(request):
        if request.params["protocolVersion"] != LEGACY[0]:
            raise RpcError(-32602, "Unsupported protocol version")
        return await initialize(request)

    server.handlers["initialize"] = strict
    found = await probe(server)
    assert (agreed(found), found.transport) == ([LEGACY[0]], "sse")
    assert list(found.quirks) == ["refuses_unknown_version"]


@pytest.mark.parametrize(
    ("quirk", "trigger", "status", "headers"),
    [
        ("no_get_stream", "GET", 405, {}),
        ("keeps_sessions", "DELETE", 405, {}),
        ("odd_session_refusal", "ping", 400, {}),
        ("odd_acknowledgement", "notifications/initialized", 204, {}),
        ("fails:prompts/list", "prompts/list", 500, {}),
        ("discover_upsets_it", "server/discover", 500, {}),
        ("discover_opens_session", "server/discover", 400, {"Mcp-Session-Id": "leaked"}),
    ],
)
async def test_a_quirk_on_the_wire_is_named(lab, quirk, trigger, status, headers):
    server = await lab.server()

    async def misbehave(http, body):
        method = body["method"] if body else http.method
        if method == trigger and not (method == "ping" and http.headers["Mcp-Session-Id"] in server.sessions):
            return web.Response(status=status, headers=headers)
        return None

    server.intercept = misbehave
    found = await probe(server)
    assert (list(found.quirks), len(agreed(found))) == ([quirk], 4)
    assert found.backends["scripted"].get("era") == ("legacy" if trigger == "server/discover" else None)


async def test_the_block_names_the_address_that_a_redirect_leads_to(lab):
    server = await lab.server()
    url, server.path = server.url, "/mcp/"

    async def redirect(http, body):
        return web.Response(status=307, headers={"Location": "/mcp/"}) if http.path == "/mcp" else None

    server.intercept = redirect
    found = await survey.probe(BackendSettings(url=url))
    assert (list(found.quirks), found.backends) == (["redirects"], {"scripted": {"url": url + "/"}})


async def test_a_banner_on_stdout_is_a_quirk(lab):
    server = await lab.server(transport="stdio")
    found = await survey.probe(
        BackendSettings(command=["sh", "-c", 'echo Welcome; exec "$@"', "-", *server.command])
    )
    assert list(found.quirks) == ["stdout_noise"]


async def protect(server, **provider):
    origin = server.url.removesuffix("/mcp")
    documents = {
        "/metadata": {
            "resource": server.url,
            "authorization_servers": [origin],
            "scopes_supported": ["read"],
        },
        "/.well-known/oauth-authorization-server": {"issuer": origin, **provider},
    }

    async def guard(http, body):
        if http.path in documents:
            return web.json_response(documents[http.path])
        if http.headers.get("Authorization") == "Bearer hunter2":
            return None
        return web.Response(
            status=401, headers={"WWW-Authenticate": f'Bearer resource_metadata="{origin}/metadata"'}
        )

    server.intercept = guard
    return origin


@pytest.mark.parametrize(
    ("provider", "registration"),
    [
        ({"registration_endpoint": "/register"}, ["dcr", "pre-registered"]),
        ({"client_id_metadata_document_supported": True}, ["cimd", "pre-registered"]),
    ],
)
async def test_a_protected_server_shows_how_to_register(lab, provider, registration):
    server = await lab.server()
    issuer = await protect(server, **provider)
    found = await probe(server)
    assert "--header" in found.problem
    assert (found.auth.required, found.auth.issuer, found.auth.scopes) == (True, issuer, ["read"])
    assert found.auth.registration == registration
    assert [use.feature for use in found.deprecated] == ["dcr"] * ("dcr" in registration)


async def test_the_printed_block_serves_the_server_and_holds_no_secret(lab):
    server = await lab.server(name="Bad\x1b[2J\nName")
    await protect(server)
    ended = await eragate("probe", server.url, "-H", "Authorization: Bearer hunter2")
    assert ended.status == 0
    assert "required (Bearer)" in ended.out
    assert "hunter2" not in ended.out and "\x1b" not in ended.out

    block = yaml.safe_load(ended.out[ended.out.index("backends:") :])
    gateway = await lab.gateway(block["backends"], env={"AUTHORIZATION": "Bearer hunter2"})
    assert "echo" in await (await lab.client(gateway.url)).tool_names()


@pytest.mark.parametrize(
    ("response", "said"),
    [
        (lambda: web.Response(text="<html>", content_type="text/html"), "HTTP 200 (text/html)"),
        (lambda: web.json_response({"hello": "world"}), "HTTP 200 (application/json)"),
        (lambda: web.Response(status=404, text="Not found"), "HTTP 404 (text/plain)"),
    ],
)
async def test_a_url_that_is_no_mcp_server(lab, response, said):
    server = await lab.server()

    async def website(http, body):
        return response()

    server.intercept = website
    found = await probe(server)
    assert found.problem.startswith("This is no MCP server") and said in found.problem
    assert (found.era, found.backends) == (None, {})


async def test_silence_is_not_waited_out_for_each_revision(lab):
    server = await lab.server()

    async def hang(http, body):
        await asyncio.Future()

    server.intercept = hang
    assert "did not answer in time" in (await probe(server, startup_timeout=0.3)).problem
    assert len(server.ledger.http) == 2


@pytest.mark.parametrize(
    ("command", "said"),
    [
        (["no-such-program"], "cannot start 'no-such-program'"),
        ([sys.executable, "-c", "raise SystemExit('API_KEY is not set')"], "API_KEY is not set"),
    ],
)
async def test_a_command_that_is_no_mcp_server(command, said):
    assert said in (await survey.probe(BackendSettings(command=command))).problem


async def test_the_command_says_what_is_wrong_by_its_exit_code():
    closed, mistyped = await asyncio.gather(
        eragate("probe", f"http://127.0.0.1:{free_port()}/mcp", "--json"),
        eragate("probe", "ws://127.0.0.1/mcp"),
    )
    assert (closed.status, closed.json["problem"]) == (1, "The server cannot be reached: connection refused.")
    assert mistyped.status == 2 and "expected a URL that starts with http://" in mistyped.err
