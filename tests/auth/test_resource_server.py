"""The gateway judges each request's token itself."""

import asyncio
import base64
import json
import random
import signal
import time

import jwt
import pytest

from tests.auth.kit import attempt, bearer, everything_seen_by
from tests.support import MODERN, TASKS, RpcError, eventually, text_of
from tests.support.identity import Provider, new_key

KEY = "key-of-the-build-bot"
METADATA = "https://mcp.example.com/.well-known/oauth-protected-resource"
AUDIENCE = "https://mcp.example.com/mcp"
LEGACY = "2025-11-25"


@pytest.fixture(scope="module")
async def fleet(module_lab, shared_provider):
    settings = {"identity_header": "X-User", "forward_headers": "X-Tenant", "cache": {"scope": "public"}}
    return await module_lab.fleet(
        {"old": {"settings": settings}, "new": {"revision": MODERN}},
        auth={"api_keys": {"build-bot": KEY}, "jwt": {"issuer": shared_provider.url}, "scopes": "mcp"},
        public_url="https://mcp.example.com",
        log={"level": "debug"},
    )


@pytest.fixture
def token(provider, fleet):
    for server in fleet.values():
        server.reset()
    return lambda sub="ann", **claims: provider.token(sub, **{"aud": AUDIENCE, "scope": "mcp"} | claims)


def signed_again(token, key, algorithm):
    claims = jwt.decode(token, options={"verify_signature": False})
    return jwt.encode(claims, key, algorithm, {"kid": "first"})


def with_claims_of(other, token):
    header, _, signature = token.split(".")
    return ".".join([header, other.split(".")[1], signature])


BAD_TOKENS = {
    "unknown key": lambda token: KEY + "x",
    "not a JWT": lambda token: "a.b.c",
    "two words": lambda token: token() + " more",
    "not ASCII": lambda token: "tökén.€.x",
    "expired": lambda token: token(exp=time.time() - 1),
    "long expired": lambda token: token(exp=time.time() - 3600),
    "never expiring": lambda token: token(exp=None),
    "endless": lambda token: token(exp=float("inf")),
    "not yet valid": lambda token: token(nbf=time.time() + 600),
    "another issuer": lambda token: token(iss="https://other.example.com"),
    "another audience": lambda token: token(aud="https://other.example.com/mcp"),
    "another route": lambda token: token(aud=f"{AUDIENCE}/new"),
    "no audience": lambda token: token(aud=None),
    "no subject": lambda token: token(None),
    "a line break in the name": lambda token: token("ann\r\nX-Admin: 1"),
    "an API key's name": lambda token: token("build-bot"),
    "another signer": lambda token: token(key=new_key()),
    "altered": lambda token: with_claims_of(token("root"), token()),
    "unsigned": lambda token: signed_again(token(), None, "none"),
    "HMAC": lambda token: signed_again(token(), "k" * 32, "HS256"),
}


@pytest.mark.parametrize("kind", BAD_TOKENS)
async def test_a_bad_token_gets_401_before_any_backend_work_or_cache_hit(lab, fleet, token, kind):
    assert (await attempt(lab, fleet.url("old"), token(), "tools/list")).result["tools"]
    seen = len(fleet["old"].ledger.received)
    for method in ("tools/list", "tools/call"):
        reply = await attempt(lab, fleet.url("old"), BAD_TOKENS[kind](token), method)
        assert reply.status == 401
        assert 'error="invalid_token"' in reply.headers["WWW-Authenticate"]
        assert f'resource_metadata="{METADATA}/mcp/old"' in reply.headers["WWW-Authenticate"]
    assert len(fleet["old"].ledger.received) == seen


async def test_mangled_tokens_are_refused_without_a_crash(lab, fleet, token):
    chance, good = random.Random(6), token()
    client = await lab.client(fleet.url("old"))
    oddities = [None, 1, 1e400, "", "first", "RS256", [], [[]], {}, True, "\ud800"]
    for _ in range(100):
        parts = good.split(".")
        index = chance.randrange(2)
        fields = json.loads(base64.urlsafe_b64decode(parts[index] + "=="))
        fields[chance.choice([*fields, "crit", "b64"])] = chance.choice(oddities)
        parts[index] = base64.urlsafe_b64encode(json.dumps(fields).encode()).rstrip(b"=").decode()
        assert (await client.send("tools/list", headers=bearer(".".join(parts)))).status == 401


@pytest.mark.parametrize("headers", [{}, {"Authorization": "Basic YTpi"}])
async def test_no_token_gets_a_challenge_without_an_error(lab, fleet, token, headers):
    reply = await attempt(lab, f"{fleet.gateway.url}?access_token={token()}", headers=headers)
    challenge = f'Bearer realm="eragate", scope="mcp", resource_metadata="{METADATA}/mcp"'
    assert (reply.status, reply.headers["WWW-Authenticate"]) == (401, challenge)


@pytest.mark.parametrize("method", ["GET", "DELETE"])
@pytest.mark.parametrize("path", ["/mcp", "/mcp/old"])
async def test_every_http_method_needs_a_token(fleet, http, method, path):
    async with http.request(method, fleet.gateway.origin + path) as response:
        assert response.status == 401


async def test_a_missing_scope_gets_403(lab, fleet, token):
    reply = await attempt(lab, fleet.url("old"), token(scope="other"))
    assert reply.status == 403
    assert 'error="insufficient_scope"' in reply.headers["WWW-Authenticate"]
    assert 'scope="mcp"' in reply.headers["WWW-Authenticate"]
    assert (await attempt(lab, fleet.url("old"), token(scope=None, scp=["mcp"]))).status == 200


async def test_a_token_for_one_backend_opens_that_one_only(lab, fleet, token):
    narrow = token(aud=f"{AUDIENCE}/new")
    urls = fleet.url("new"), fleet.url("old"), fleet.gateway.url
    assert [(await attempt(lab, url, narrow)).status for url in urls] == [200, 401, 401]


@pytest.mark.parametrize("path, resource", [("", "/mcp"), ("/mcp", "/mcp"), ("/mcp/old", "/mcp/old")])
async def test_the_metadata_is_built_from_public_url(fleet, provider, http, path, resource):
    async with http.get(f"{fleet.gateway.origin}/.well-known/oauth-protected-resource{path}") as response:
        assert await response.json() == {
            "resource": f"https://mcp.example.com{resource}",
            "authorization_servers": [provider.url],
            "bearer_methods_supported": ["header"],
            "scopes_supported": ["mcp"],
        }


@pytest.mark.parametrize("revision, transport", [(MODERN, "http"), (LEGACY, "http"), ("2024-11-05", "sse")])
async def test_no_client_token_reaches_a_backend_a_log_or_the_admin_port(
    lab, fleet, token, http, revision, transport
):
    secrets = [token(), KEY, refused := token(aud="elsewhere")]
    for name in fleet:
        for secret in secrets[:2]:
            client = await lab.client(fleet.url(name), revision, transport, headers=bearer(secret))
            assert text_of(await client.call("ask", kind="sampling", text="?")) == "kit: ?"
        assert (await attempt(lab, fleet.url(name), refused)).status == 401
        assert not [headers for _, headers in fleet[name].ledger.http if "Authorization" in headers]
    await fleet.gateway.wait_log("request", caller="build-bot")
    shown = [repr(fleet.gateway.logs), *map(everything_seen_by, fleet.values())]
    for path in ("/", "/metrics", "/readyz", "/status.json"):
        async with http.get(fleet.gateway.admin_url + path) as response:
            shown.append(await response.text())
    assert not [secret for secret in secrets if secret[-20:] in "".join(shown)]


async def test_the_identity_header_cannot_be_forged(lab, fleet, token):
    for credential, name in [(token("zoë 100%"), "zo%C3%AB%20100%25"), (KEY, "build-bot")]:
        await attempt(lab, fleet.url("old"), credential, headers={"X-User": "root", "X-Tenant": "blue"})
        headers = fleet["old"].ledger.requests("tools/call")[-1].headers
        assert (headers.getall("X-User"), headers["X-Tenant"]) == ([name], "blue")


async def test_a_session_outlives_a_token_and_belongs_to_its_caller(lab, fleet, token):
    client = await lab.client(fleet.url("old"), LEGACY, headers=bearer(token()))
    session = text_of(await client.call("session"))
    client.headers = bearer(token("bob"))
    assert (await client.send("tools/list")).status == 404
    assert await client.open_stream() is None
    assert await client.delete() == 404
    client.headers = bearer(token())
    assert text_of(await client.call("session")) == session


@pytest.mark.parametrize("backend", ["old", "new"])
async def test_request_state_outlives_a_token_and_belongs_to_its_caller(lab, fleet, token, backend):
    client = await lab.client(fleet.url(backend), headers=bearer(token()))
    params = {"name": "ask", "arguments": {"text": "?"}}
    retry = params | await client.answers_to((await client.send("tools/call", params)).result)
    assert (await client.send("tools/call", retry, headers=bearer(token("bob")))).error.code == -32602
    assert text_of((await client.send("tools/call", retry, headers=bearer(token()))).result) == "kit: ?"


@pytest.mark.parametrize("backend", ["old", "new"])
async def test_a_task_outlives_a_token_and_belongs_to_its_caller(lab, fleet, token, backend):
    capabilities = {"extensions": {TASKS: {}}}
    client = await lab.client(fleet.url(backend), headers=bearer(token()), capabilities=capabilities)
    task = {"taskId": (await client.call("research"))["taskId"]}
    for method in ("tasks/get", "tasks/cancel"):
        with pytest.raises(RpcError):
            await client.request(method, task, headers=bearer(token("bob")))
    assert (await client.request("tasks/get", task, headers=bearer(token())))["status"] != "cancelled"


async def test_streams_end_and_a_known_token_is_refused_when_it_expires(lab, fleet, token, http):
    expiry = time.time() + 3
    headers = bearer(token(exp=expiry))
    modern = await lab.client(fleet.url("old"), headers=headers)
    legacy = await lab.client(fleet.url("old"), LEGACY, headers=headers, get_stream=False)
    sse = await http.get(fleet.url("old"), headers=headers | {"Accept": "text/event-stream"})
    streams = [
        await modern.listen(toolsListChanged=True),
        await legacy.open_stream(),
        modern.start(sse.read()),
    ]
    await asyncio.wait(streams, timeout=15, return_when=asyncio.FIRST_COMPLETED)
    assert time.time() > expiry - 0.1
    await eventually(lambda: all(stream.done() for stream in streams) and time.time() > expiry)
    assert (await modern.send("tools/list")).status == 401


async def test_keys_rotate_with_bounded_fetching_and_outlive_their_issuer(lab):
    provider = await lab.enter_async_context(Provider())
    server = await lab.server()
    gateway = await lab.gateway(server, auth={"jwt": {"issuer": provider.url, "audience": "gateway"}})

    async def status(token):
        return (await attempt(lab, gateway.url, token)).status

    old = provider.token()
    assert await status(old) == 200
    stranger, provider.keys = provider.keys["first"], {"second": new_key()}
    assert await status(provider.token()) == 200
    assert await status(old) == 401, "its key is gone, though it was verified before"
    fetches, began = len(provider.asked("/jwks")), time.monotonic()
    assert {await status(provider.token(key=stranger, kid=f"made-up-{n}")) for n in range(20)} == {401}
    assert len(provider.asked("/jwks")) <= fetches + 1 + (time.monotonic() - began) // 5

    provider.down = True
    gateway.signal(signal.SIGHUP)
    await gateway.wait_metric("eragate_reloads_total", 1)
    assert await status(provider.token()) == 200


async def test_an_unreachable_issuer_lets_nobody_in_and_a_removed_key_is_noticed(lab):
    provider = await lab.enter_async_context(Provider())
    provider.down = True
    settings = {"issuer": provider.url, "audience": "gateway", "keys_refresh": "50ms"}
    server = await lab.server()
    gateway = await lab.gateway(server, auth={"jwt": settings})
    token = provider.token()
    reply = await attempt(lab, gateway.url, token)
    assert (reply.status, server.ledger.runs) == (503, [])
    assert (await attempt(lab, gateway.url, provider.token(iss="https://other.example.com"))).status == 401

    provider.down = False
    await gateway.wait_log("issuer_up")
    assert (await attempt(lab, gateway.url, token)).status == 200
    provider.down = True
    await eventually(lambda: len(gateway.logged("issuer_down")) == 2)
    assert (await attempt(lab, gateway.url, provider.token())).status == 200

    provider.keys, provider.down = {}, False
    await eventually(lambda: len(gateway.logged("issuer_up")) == 2)
    assert (await attempt(lab, gateway.url, token)).status == 401


async def test_a_reload_revokes_an_api_key(lab):
    server = await lab.server()
    gateway = await lab.gateway(server, auth={"api_keys": {"bot": KEY}})
    assert (await attempt(lab, gateway.url, KEY)).status == 200
    assert (await attempt(lab, gateway.url)).headers["WWW-Authenticate"] == 'Bearer realm="eragate"'
    gateway.write_config({"backends": {"main": server.backend()}, "auth": {"api_keys": {"bot": "new-key"}}})
    gateway.signal(signal.SIGHUP)
    await gateway.wait_metric("eragate_reloads_total", 1)
    assert [(await attempt(lab, gateway.url, key)).status for key in (KEY, "new-key")] == [401, 200]
