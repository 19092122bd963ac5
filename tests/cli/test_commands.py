"""What the commands make of a slip, and of an input that ends."""

import asyncio
import json
import signal

import psutil
import pytest

from tests.support import eventually
from tests.support.cli import eragate
from tests.support.gateway import COMMAND
from tests.support.wire import ROOT

PIPES = {
    "stdin": asyncio.subprocess.PIPE,
    "stdout": asyncio.subprocess.PIPE,
    "stderr": asyncio.subprocess.PIPE,
    "cwd": ROOT,
}
FREE_PORTS = ("--port", "0", "--admin-port", "0")


async def test_stdio_answers_every_request_after_its_input_ends(lab):
    server = await lab.server()
    greeting = {
        "protocolVersion": "2025-11-25",
        "capabilities": {},
        "clientInfo": {"name": "a", "version": "1"},
    }
    requests = [("initialize", greeting), ("tools/call", {"name": "echo"}), ("tools/call", {"name": "hang"})]
    lines = [
        json.dumps({"jsonrpc": "2.0", "id": id, "method": method, "params": params})
        for id, (method, params) in enumerate(requests)
    ]
    stdio = await asyncio.create_subprocess_exec(*COMMAND, "stdio", server.backend()["url"], **PIPES)
    out, _ = await stdio.communicate("\n".join(lines).encode())
    replies = {reply["id"]: reply for reply in map(json.loads, out.splitlines()) if "method" not in reply}
    assert "result" in replies[1] and "outcome is unknown" in replies[2]["error"]["message"]


async def test_serve_takes_a_bare_url(lab):
    url = (await lab.server()).backend()["url"]
    serve = await asyncio.create_subprocess_exec(*COMMAND, "serve", *FREE_PORTS, url, **PIPES)
    try:
        client = await lab.client(json.loads(await serve.stderr.readline())["url"])
        assert "echo" in await client.tool_names()
    finally:
        serve.terminate()
        await serve.communicate()


async def test_a_signal_while_workers_start_is_obeyed(lab):
    flags = ("--workers", "2", *FREE_PORTS, "--backend", (await lab.server()).backend()["url"])
    serve = await asyncio.create_subprocess_exec(*COMMAND, "serve", *flags, **PIPES)
    await eventually(lambda: len(psutil.Process(serve.pid).children()) == 2, timeout=60)
    serve.send_signal(signal.SIGHUP)
    serve.terminate()
    _, log = await serve.communicate()
    assert serve.returncode == 0 and b"crash" not in log, log


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [(["127.0.0.1:1/mcp"], "starts with http://"), (["https://127.0.0.1:1/mcp", "--ca", "LICENSE"], "PEM")],
)
async def test_probe_names_a_slip(arguments, advice):
    ended = await eragate("probe", *arguments)
    assert ended.status == 2 and advice in ended.err
