"""Programs that people really run: reference servers behind the gateway, and the Inspector before it."""

import json
import os

import pytest

from tests.interop.sdk import CLIENTS, call, printed
from tests.support import peers, text_of

pytestmark = pytest.mark.interop

either_era = pytest.mark.parametrize("client", ["python2-modern", "python2-legacy"])


async def through_gateway(lab, client, backend, *requests):
    gateway = await lab.gateway({"main": backend})
    return await CLIENTS[client](gateway.url, requests)


@either_era
async def test_filesystem_server(lab, client, tmp_path):
    note = tmp_path / "note.txt"
    _, read, outside = await through_gateway(
        lab,
        client,
        {"command": peers.npm_program("mcp-server-filesystem", tmp_path)},
        call("write_file", path=str(note), content="déjà\u2028vu\n"),
        call("read_text_file", path=str(note)),
        call("list_directory", path=str(tmp_path.parent)),
    )
    assert note.read_text("utf-8") == text_of(read) == "déjà\u2028vu\n"
    assert outside["isError"]


@either_era
async def test_memory_server(lab, client, tmp_path):
    ada = {"name": "Ada", "entityType": "person", "observations": ["writes programs"]}
    env = {"MEMORY_FILE_PATH": str(tmp_path / "memory.jsonl")}
    _, found = await through_gateway(
        lab,
        client,
        {"command": peers.npm_program("mcp-server-memory"), "env": env},
        call("create_entities", entities=[ada]),
        call("search_nodes", query="programs"),
    )
    assert found["structuredContent"]["entities"] == [ada]
    assert "Ada" in (tmp_path / "memory.jsonl").read_text()


@either_era
async def test_time_server(lab, client):
    [converted] = await through_gateway(
        lab,
        client,
        {"command": peers.python_mcp1("-m", "mcp_server_time", "--local-timezone", "UTC")},
        call("convert_time", source_timezone="UTC", time="12:00", target_timezone="Asia/Tokyo"),
    )
    assert "T21:00:00+09:00" in json.loads(text_of(converted))["target"]["datetime"]


@pytest.mark.parametrize(("era", "backend_era"), [("modern", "legacy"), ("legacy", "modern")])
async def test_inspector_command_line(lab, era, backend_era, tmp_path):
    gateway = await lab.gateway({"main": lab.peer(peers.typescript_server(backend_era))})

    async def inspect(*args):
        command = peers.npm_program("mcp-inspector", "--cli", gateway.url, "--protocol-era", era, *args)
        return await printed(command, env=os.environ | {"HOME": str(tmp_path)})

    listed = await inspect("--method", "tools/list")
    assert "greet" in [tool["name"] for tool in listed["tools"]]
    greeted = await inspect("--method", "tools/call", "--tool-name", "greet", "--tool-arg", "name=Ada")
    assert text_of(greeted) == "Hello, Ada!"
