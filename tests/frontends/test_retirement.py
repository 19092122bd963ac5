"""A legacy revision is allowed, then warned of, then refused."""

import signal

import pytest
import yaml

from gateway.config import ConfigError, load
from tests.support import MODERN, RpcError, text_of

BACKENDS = {"main": {"revision": "2024-11-05"}}
LINK = "https://wiki.example.com/mcp"
SETTINGS = {
    "retire": {
        "legacy": {"stage": "refuse", "link": LINK},
        "2025-06-18": {"stage": "warn", "sunset": "2027-03-31", "link": LINK},
        "2025-11-25": "allow",
    }
}


@pytest.mark.parametrize("revision", ["2025-11-25", MODERN])
async def test_an_allowed_client_notices_nothing_even_on_a_server_of_a_retired_revision(connect, revision):
    reply = await (await connect("main", revision)).send("tools/call", {"name": "echo"})
    assert reply.result and not {"Deprecation", "Sunset", "Link"} & reply.headers.keys()


@pytest.mark.parametrize("transport", ["http", "sse"])
@pytest.mark.parametrize("tool", ["echo", "log"], ids=["json", "streamed"])
async def test_a_warned_client_is_served_with_the_headers(fleet, connect, transport, tool):
    client, labels = await connect("main", "2025-06-18", transport), {"client_version": "2025-06-18"}
    before = await fleet.gateway.metric("eragate_retirement_requests_total", stage="warn", **labels)
    reply = await client.send("tools/call", {"name": tool})
    assert reply.result
    assert reply.headers["Deprecation"] == "@1764028800"  # 2025-11-25, when its successor came out
    assert reply.headers["Sunset"] == "Wed, 31 Mar 2027 00:00:00 GMT"
    assert reply.headers["Link"] == f'<{LINK}>; rel="deprecation"'
    assert (
        await fleet.gateway.metric("eragate_retirement_requests_total", stage="warn", **labels) == before + 1
    )
    assert await fleet.gateway.metric("eragate_sunset_timestamp_seconds", **labels) == 1806451200


@pytest.mark.parametrize("transport", ["http", "sse"])
async def test_a_refused_client_is_told_what_to_upgrade_and_shows_in_the_report(fleet, connect, transport):
    with pytest.raises(RpcError) as refusal:
        await connect("main", "2025-03-26", transport, name=f"old-{transport}")
    assert refusal.value.message == (
        f"MCP 2025-03-26 has been retired here. Upgrade your client (old-{transport} 1.0), or its MCP SDK, "
        f"to a release that speaks {MODERN} or 2025-11-25 or 2025-06-18. See {LINK}"
    )
    assert (refusal.value.code, refusal.value.data["supported"]) == (
        -32602,
        [MODERN, "2025-11-25", "2025-06-18"],
    )
    assert not fleet["main"].ledger.handshakes

    async with fleet.gateway.http.get(fleet.gateway.admin_url + "/report") as response:
        [use] = [use for use in (await response.json())["revisions"] if use["revision"] == "2025-03-26"]
    assert (f"old-{transport}", 0, 1) in [(c["client"], c["count"], c["refused"]) for c in use["clients"]]


async def test_a_reload_refuses_open_sessions_and_another_takes_it_back(lab):
    gateway = await lab.gateway(await lab.server())
    client, config = (
        await lab.client(gateway.url, "2025-11-25"),
        yaml.safe_load(gateway.config_file.read_text()),
    )

    async def reload(number, stage):
        gateway.write_config({**config, "retire": {"legacy": stage}})
        gateway.signal(signal.SIGHUP)
        await gateway.wait_metric("eragate_reloads_total", number, outcome="ok")

    await reload(1, "refuse")
    assert "retired" in (await client.send("tools/call", {"name": "echo"})).error.message
    await gateway.wait_log("request", outcome="retired")
    await reload(2, "allow")
    assert text_of(await client.call("echo", text="back")) == "back"


@pytest.mark.parametrize(
    ("retire", "said"),
    [
        ({MODERN: "refuse"}, "expected 'legacy' or one of 2025-11-25"),
        ({"legacy": "deny"}, "expected 'allow', 'warn' or 'refuse'"),
        ({"legacy": {"stage": "warn", "sunset": "March"}}, "expected a date"),
        ({"legacy": {"stage": "allow", "sunset": "2027-03-31"}}, "do nothing"),
    ],
)
def test_a_mistake_is_named(retire, said):
    with pytest.raises(ConfigError, match=said):
        load(None, {"backends": {"main": {"command": "true"}}, "retire": retire})
