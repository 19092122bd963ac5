"""Policy, rate and audit for verified callers."""

import pytest

from tests.support import MODERN, catalog
from tests.support.identity import Provider

POLICY = [
    {"unless": {"scope": ["write", "admin"]}, "tools": {"deny": "reply"}},
    {"when": {"name": "ci-*"}, "backends": "d*", "tools": {"allow": "echo"}},
    {
        "when": {"claims": {"realm.roles": "guest", "https://example.com/trial": "true"}},
        "tools": {"allow": []},
    },
]
RATE = 20


@pytest.fixture(scope="module")
async def guarded(module_lab):
    provider = await module_lab.enter_async_context(Provider())
    hints = {"ttlMs": 60_000, "cacheScope": "public"}
    backends = {
        name: {"revision": MODERN, "cache_hints": hints, "settings": {"forward_headers": "X-Tenant"}}
        for name in ("docs", "wiki")
    }
    fleet = await module_lab.fleet(
        backends,
        auth={"api_keys": {"ci-build": "k" * 32}, "jwt": {"issuer": provider.url, "audience": "gateway"}},
        policy=POLICY,
        limits={"rate": f"{RATE}/1000d", "merge_timeout": "10s"},
        log={"audit": True},
    )
    return fleet, provider


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


EVERY = set(catalog.TOOLS)
GUEST = {"realm": {"roles": ["staff", "guest"]}}


@pytest.mark.parametrize("revision", ["2025-11-25", MODERN])
@pytest.mark.parametrize(
    ("name", "claims", "in_docs", "in_wiki"),
    [
        ("writer", {"scope": "read write"}, EVERY, EVERY),
        ("reader", {"scope": "read"}, EVERY - {"reply"}, EVERY - {"reply"}),
        ("ci-build", None, {"echo"}, EVERY - {"reply"}),
        ("guest", {"scope": "admin", **GUEST}, EVERY, EVERY),
        ("trial", {"scope": "admin", "https://example.com/trial": True, **GUEST}, set(), set()),
    ],
)
async def test_each_caller_gets_its_own_part_of_a_shared_list(
    lab, guarded, revision, name, claims, in_docs, in_wiki
):
    fleet, provider = guarded
    token = provider.token(name, **claims) if claims else "k" * 32
    client = await lab.client(fleet.gateway.url, revision, headers=bearer(token))
    listed = await client.request("tools/list")
    expected = {f"docs_{tool}" for tool in in_docs} | {f"wiki_{tool}" for tool in in_wiki}
    assert {tool["name"] for tool in listed["tools"]} == expected
    assert listed.get("cacheScope", "private") == "private"

    reply = await client.send("tools/call", {"name": "docs_reply", "arguments": {"result": {"content": []}}})
    assert ("result" in reply.message) == ("reply" in in_docs)
    outcome = "ok" if "reply" in in_docs else "denied"
    await fleet.gateway.wait_log("audit", caller=name, tool="docs_reply", outcome=outcome)


async def test_a_narrower_token_cannot_use_what_a_wider_one_listed_in_its_session(lab, guarded):
    fleet, provider = guarded
    client = await lab.client(
        fleet.gateway.url, "2025-11-25", headers=bearer(provider.token("eve", scope="write"))
    )
    assert "docs_reply" in await client.tool_names()
    client.headers = bearer(provider.token("eve", scope="read"))
    assert (await client.send("tools/call", {"name": "docs_reply"})).error.code == -32602


async def test_no_new_token_header_or_route_resets_a_rate(lab, guarded):
    fleet, provider = guarded
    clients = [await lab.client(url) for url in (fleet.gateway.url, fleet.url("docs"))]
    statuses = []
    for number in range(RATE + 2):
        headers = bearer(provider.token("busy")) | {"X-Tenant": str(number)}
        statuses.append((await clients[number % 2].send("tools/list", headers=headers)).status)
    assert statuses == [200] * RATE + [429] * 2


async def test_only_a_star_is_special_in_a_caller_s_name(lab):
    keys = {"renovate[bot]": "a" * 32, "renovateb": "b" * 32}
    policy = [{"when": {"name": "renovate[bot]"}, "tools": {"deny": "echo"}}]
    gateway = await lab.gateway(await lab.server(), auth={"api_keys": keys}, policy=policy)
    clients = [await lab.client(gateway.url, headers=bearer(key)) for key in keys.values()]
    assert ["echo" in await client.tool_names() for client in clients] == [False, True]
