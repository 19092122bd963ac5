"""Every official SDK as a client, through the gateway, to every official SDK as a server."""

from functools import partial

import pytest

from tests.interop.sdk import CLIENTS, call
from tests.support import peers, text_of

OUR_TOUR = {
    "call": call("greet", name="Ada"),
    "elicit": call("test_elicitation", message="Who are you?"),
    "sample": call("test_sampling", prompt="Say something."),
    "read": ("resources/read", {"uri": "test://static-text"}),
    "prompt": ("prompts/get", {"name": "test_simple_prompt"}),
}
EVERYTHING_TOUR = {
    "call": call("echo", message="Ada"),
    "elicit": call("trigger-elicitation-request"),
    "sample": call("trigger-sampling-request", prompt="Say something."),
    "read": ("resources/read", {"uri": "demo://resource/dynamic/text/1"}),
    "prompt": ("prompts/get", {"name": "simple-prompt"}),
}
SERVERS = {
    "everything-http": partial(peers.everything, "http"),
    "everything-sse": partial(peers.everything, "sse"),
    "everything-stdio": partial(peers.everything, "stdio"),
    "python1-http": partial(peers.python_server, 1, "http"),
    "python1-sse": partial(peers.python_server, 1, "sse"),
    "python1-stdio": partial(peers.python_server, 1, "stdio"),
    "python2-http": partial(peers.python_server, 2, "http"),
    "python2-stdio": partial(peers.python_server, 2, "stdio"),
    "typescript1-http": partial(peers.typescript_server, "legacy"),
    "typescript2-http": partial(peers.typescript_server, "modern"),
}
ONE_SERVER_PER_SDK = ["python1-http", "python2-http", "typescript1-http", "typescript2-http"]
OTHER_CLIENTS = [name for name in CLIENTS if not name.startswith("python2") and not name.endswith("tasks")]


async def take_tour(lab, server, clients):
    tour = EVERYTHING_TOUR if server.startswith("everything") else OUR_TOUR
    gateway = await lab.gateway({"main": lab.peer(SERVERS[server]())})
    for client in clients:
        url = gateway.origin + "/sse" if client.endswith("sse") else gateway.url
        listed, *results = await CLIENTS[client](url, [("tools/list", {}), *tour.values()])
        got = dict(zip(tour, results, strict=True))

        # server-everything lists these only to clients that can be asked.
        assert {tour[step][1]["name"] for step in ("elicit", "sample")} <= {
            t["name"] for t in listed["tools"]
        }
        assert "Ada" in text_of(got["call"]), client
        assert "from the user" in text_of(got["elicit"]), client
        assert "from the model" in text_of(got["sample"]), client
        assert "text resource" in got["read"]["contents"][0]["text"], client
        assert "simple prompt" in got["prompt"]["messages"][0]["content"]["text"], client


@pytest.mark.parametrize(
    "server",
    [pytest.param(name, marks=() if name.startswith("python2") else pytest.mark.interop) for name in SERVERS],
)
async def test_the_python_client_of_either_era_reaches_every_server(lab, server):
    await take_tour(lab, server, ["python2-modern", "python2-legacy"])


@pytest.mark.interop
@pytest.mark.parametrize("server", ONE_SERVER_PER_SDK)
async def test_the_other_clients_reach_every_sdk(lab, server):
    await take_tour(lab, server, OTHER_CLIENTS)
