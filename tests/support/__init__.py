"""A black-box kit: the real gateway as a subprocess, between raw clients and scripted servers.

    async def test_echo(lab):
        server = await lab.server("2025-06-18", transport="stdio")
        gateway = await lab.gateway(server)
        client = await lab.client(gateway.url, MODERN)
        assert text_of(await client.call("echo", text="hi")) == "hi"
        assert server.ledger.runs == ["echo"]

The kit shares no code with the gateway, so the two cannot agree on a mistake. Every message that a client
or a server receives is checked against the schema of its revision, and a violation fails the test.
`catalog.py` lists the tools, prompts and resources that every server has.
"""

from .client import Client, Reply
from .gateway import Gateway
from .lab import Lab
from .server import Request, Server
from .wire import LEGACY, META, MODERN, REVISIONS, TASKS, RpcError, eventually, text_of, text_result

__all__ = [
    "LEGACY",
    "META",
    "MODERN",
    "REVISIONS",
    "TASKS",
    "Client",
    "Gateway",
    "Lab",
    "Reply",
    "Request",
    "RpcError",
    "Server",
    "eventually",
    "text_of",
    "text_result",
]
