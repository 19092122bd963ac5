"""Finding out what a backend speaks, and noticing when that changes."""

import shutil
import socket

import pytest
from aiohttp import web

from tests.support import LEGACY, MODERN, eventually, text_of
from tests.support.wire import ROOT

BACKENDS = {
    "auto": {},
    "pinned-legacy": {"settings": {"era": "legacy"}},
    "pinned-modern": {"revision": MODERN, "settings": {"era": "modern"}},
    "pinned-wrong": {"settings": {"era": "modern"}},
}


async def test_the_era_is_remembered(fleet, connect):
    await (await connect("auto")).call("echo")
    fleet["auto"].reset()
    await (await connect("auto", caller="bob")).call("echo")
    assert not [headers for _, headers in fleet["auto"].ledger.http if headers.get("Mcp-Method")]


async def test_a_pinned_era_is_not_probed(fleet, connect):
    for backend in ("pinned-legacy", "pinned-modern"):
        await (await connect(backend)).call("echo")
    assert not [headers for _, headers in fleet["pinned-legacy"].ledger.http if headers.get("Mcp-Method")]
    assert all(headers.get("Mcp-Method") for _, headers in fleet["pinned-modern"].ledger.http)


async def test_a_wrongly_pinned_era_is_an_error_that_names_the_backend(connect):
    assert "pinned-wrong" in (await (await connect("pinned-wrong")).send("tools/list")).error.message


@pytest.mark.parametrize("transport", ["http", "stdio"])
async def test_clients_of_both_eras_work_through_an_upgrade_and_a_rollback(lab, transport):
    server = await lab.server(LEGACY[-1], transport)
    gateway = await lab.gateway(server)
    clients = [await lab.client(gateway.url, revision) for revision in (MODERN, LEGACY[-1])]
    for revision in (LEGACY[-1], MODERN, LEGACY[2]):
        if revision != server.revision:
            await server.stop()
            await eventually(lambda: not gateway.children())
            server.revision = revision
            await server.start()
        for client in clients:
            assert text_of(await client.call("ask")) == "kit: ?"
        clients.reverse()
    assert server.ledger.runs == ["ask"] * 6


async def test_a_dead_backend_is_a_prompt_error_that_names_it_and_the_gateway_still_starts(lab):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        gateway = await lab.gateway(
            {
                "refusing": {"url": f"http://127.0.0.1:{reserved.getsockname()[1]}/mcp"},
                "missing": {"command": ["/no/such/program"]},
                "exiting": {"command": ["sh", "-c", "exit 3"]},
            }
        )
        for name in ("refusing", "missing", "exiting"):
            modern = await lab.client(f"{gateway.url}/{name}")
            for method in ("server/discover", "tools/list"):
                error = (await modern.send(method)).error
                assert (name in error.message, error.status >= 500) == (True, True)
            with pytest.raises(Exception, match=name):
                await lab.client(modern.url, LEGACY[-1])


async def test_a_backend_that_was_down_at_first_is_detected_when_it_comes_up(lab):
    server = await lab.server(MODERN)
    await server.stop()
    client = await lab.client((await lab.gateway(server)).url)
    assert (await client.send("tools/list")).error.status >= 500
    await server.start()

    async def served():
        return "result" in (await client.send("tools/list")).message

    await eventually(served)


@pytest.mark.parametrize("era", ["auto", "modern"])
async def test_a_future_revision_takes_one_entry_in_the_table(lab, tmp_path, era):
    """A gateway that has it steps down for today's servers, and serves its clients from them."""
    table = shutil.copytree(ROOT / "gateway", tmp_path / "gateway") / "protocol/revisions.py"
    table.write_text(
        table.read_text().replace("in (_2026", 'in (replace(_2026_07_28, name="2099-01-01"), _2026')
    )
    server = await lab.server(MODERN)

    async def refuse_the_future(http, body):
        if (asked := http.headers["MCP-Protocol-Version"]) != MODERN:
            error = {"code": -32022, "message": "No", "data": {"supported": [MODERN], "requested": asked}}
            return web.json_response({"jsonrpc": "2.0", "id": body["id"], "error": error}, status=400)
        return None

    server.intercept = refuse_the_future
    env = {"PYTHONPATH": str(tmp_path), "PYTHONSAFEPATH": "1"}
    client = await lab.client((await lab.gateway({"main": server.backend(era=era)}, env=env)).url)
    assert (await client.discover())["supportedVersions"] == ["2099-01-01", MODERN]
    assert await client.call("echo") and server.ledger.runs == ["echo"]
