"""The gateway's own credentials towards a backend, and `eragate login`."""

import asyncio
from types import SimpleNamespace

import pytest
from aiohttp import web

from tests.auth.kit import attempt, client_of, everything_seen_by
from tests.support import MODERN, eventually
from tests.support.gateway import Gateway
from tests.support.identity import CLIENT_ID, CLIENT_SECRET, TOKEN_EXCHANGE, Provider, log_in


async def protected(lab, provider, revision="2025-11-25"):
    """A server that takes the tokens of its `provider`, if that has granted them its `scope`."""
    server = await lab.server(revision)
    server.provider, server.scope, server.resource = provider, None, server.url

    async def intercept(http, body):
        if http.path == "/.well-known/oauth-protected-resource/mcp":
            metadata = {"resource": server.resource, "authorization_servers": [server.provider.url]}
            return web.json_response(metadata)
        if http.headers.get("Authorization", "").removeprefix("Bearer ") not in server.provider.issued:
            return web.Response(status=401, headers={"WWW-Authenticate": 'Basic a=b, Bearer scope="read"'})
        if server.scope and server.scope not in server.provider.asked("/authorize")[-1]["scope"]:
            challenge = f'Bearer error="insufficient_scope", scope="{server.scope}"'
            return web.Response(status=403, headers={"WWW-Authenticate": challenge})
        return None

    server.intercept = intercept
    return server


def token_of_last_call(server):
    return server.ledger.requests("tools/call")[-1].headers["Authorization"].removeprefix("Bearer ")


async def until_it_works(lab, gateway):
    async def works():
        return "result" in (await attempt(lab, gateway.url)).message

    await eventually(works)


async def test_client_credentials_are_fetched_once_and_renewed(lab, provider):
    server = await protected(lab, provider)
    oauth = client_of(provider, grant="client_credentials", scopes=["a", "b"])
    gateway = await lab.gateway({"main": server.backend(oauth=oauth)})
    replies = await asyncio.gather(*(attempt(lab, gateway.url, f"own-token-{n}") for n in range(10)))
    assert all(reply.result for reply in replies)
    assert provider.asked("/token") == [
        {"grant_type": "client_credentials", "scope": "a b", "resource": server.url}
    ]
    assert "own-token" not in everything_seen_by(server)

    # A revoked token: the refused call is not sent again, and the next one has a new token.
    provider.issued.clear()
    provider.lifetime = 2
    reply = await attempt(lab, gateway.url, "own-token-0")
    assert reply.status == 502 and "WWW-Authenticate" not in reply.headers
    assert len(provider.asked("/token")) == 1
    assert (await attempt(lab, gateway.url)).result

    short_lived = token_of_last_call(server)

    async def renewed():
        assert (await attempt(lab, gateway.url)).result
        return token_of_last_call(server) != short_lived

    await eventually(renewed)


async def test_a_read_is_sent_again_with_a_new_token(lab, provider):
    server = await protected(lab, provider, MODERN)
    gateway = await lab.gateway(
        {"main": server.backend(oauth=client_of(provider, grant="client_credentials"))}
    )
    client = await lab.client(gateway.url)
    await client.call("echo")
    provider.issued.clear()
    assert (await client.request("prompts/list"))["prompts"]


async def test_each_users_token_is_exchanged_and_never_passed_on(lab, provider):
    server = await protected(lab, provider)
    gateway = await lab.gateway(
        {"main": server.backend(oauth=client_of(provider, grant="token_exchange", audience="backend"))},
        auth={"jwt": {"issuer": provider.url, "audience": "gateway"}, "api_keys": {"bot": "key"}},
        log={"level": "debug"},
    )
    tokens = [provider.token(user) for user in ("ann", "bob")]
    for token in tokens * 2:
        assert (await attempt(lab, gateway.url, token)).result
        asked = provider.issued[token_of_last_call(server)]
        assert (asked["grant_type"], asked["audience"]) == (TOKEN_EXCHANGE, "backend")
        assert asked["subject_token"] == token
    assert len(provider.issued) == 2
    assert "names none" in (await attempt(lab, gateway.url, "key")).error.message

    provider.user = None  # it refuses, and quotes the token
    tokens.append(provider.token("eve"))
    messages = [(await attempt(lab, gateway.url, tokens[-1])).error.message for _ in range(3)]
    assert all("invalid_grant" in message for message in messages)
    assert (await attempt(lab, gateway.url, tokens[0])).result
    await gateway.wait_log("backend_token_failed")
    shown = repr((gateway.logs, messages)) + everything_seen_by(server)
    assert not [secret for secret in (*tokens, CLIENT_SECRET) if secret in shown]


@pytest.fixture
async def operator(lab, provider, tmp_path):
    server = await protected(lab, provider)
    settings = {"state_dir": str(tmp_path / "state")}

    def backends(**oauth):
        return {"main": server.backend(oauth={"grant": "login", **oauth})}

    async def login(*flags, **oauth):
        file = Gateway(tmp_path / "gateway.yaml")
        file.write_config({"backends": backends(**oauth), **settings})
        return await log_in(file.config_file, "main", *flags)

    return SimpleNamespace(
        server=server,
        login=login,
        gateway=lambda: lab.gateway(backends(), **settings),
        state=tmp_path / "state",
    )


async def test_a_login_serves_a_running_gateway_and_steps_up(lab, provider, operator):
    gateway = await operator.gateway()
    assert "eragate login main" in (await attempt(lab, gateway.url)).error.message
    assert (await operator.login())[0] == 0
    [registration], [authorization] = provider.asked("/register"), provider.asked("/authorize")
    assert registration["application_type"] == "native"
    assert authorization["resource"] == provider.asked("/token")[0]["resource"] == operator.server.url
    assert authorization["scope"] == "read"
    await until_it_works(lab, gateway)
    stored = b"".join(file.read_bytes() for file in operator.state.iterdir() if file.is_file())
    assert not [token for token in (*provider.issued, *provider.refresh_tokens) if token.encode() in stored]

    operator.server.scope = "write"
    assert "scope 'write'; run `eragate login main`" in (await attempt(lab, gateway.url)).error.message
    assert (await operator.login())[0] == 0
    assert provider.asked("/authorize")[-1]["scope"] == "read write"
    assert len(provider.asked("/register")) == 1
    assert (await attempt(lab, gateway.url)).result


async def test_replicas_refresh_one_at_a_time(lab, provider, operator):
    provider.lifetime = 0.001
    await operator.login()
    provider.lifetime, provider.delay = 3600, 0.3
    gateways = [await operator.gateway(), await operator.gateway()]
    replies = await asyncio.gather(*(attempt(lab, gateway.url) for gateway in gateways * 5))
    assert all(reply.result for reply in replies)
    _, refresh = provider.asked("/token")
    assert (refresh["grant_type"], refresh["resource"]) == ("refresh_token", operator.server.url)


async def test_a_given_client_comes_first_and_stays_with_its_issuer(lab, provider, operator):
    document = "https://mcp.example.com/client.json"
    provider.metadata = {"client_id_metadata_document_supported": True}
    await operator.login(client_metadata_url=document)
    await operator.login(client_id=CLIENT_ID, client_secret=CLIENT_SECRET)
    assert [asked["client_id"] for asked in provider.asked("/authorize")] == [document, CLIENT_ID]

    operator.server.provider = other = await lab.enter_async_context(Provider())
    status, said = await operator.login(client_id=CLIENT_ID, client_secret=CLIENT_SECRET)
    assert (status, other.requests) == (1, []) and f"belongs to {provider.url}" in said
    assert (await operator.login(client_metadata_url=document))[0] == 0
    assert other.asked("/authorize")[0]["client_id"] == f"registered at {other.url}"


@pytest.mark.parametrize(
    "fault, value, reason",
    [
        ("response", {"iss": "https://other.example.com", "error": "shown"}, "'iss'"),
        ("response", {"iss": None}, "'iss'"),
        ("metadata", {"issuer": "https://other.example.com"}, "another issuer"),
        ("metadata", {"code_challenge_methods_supported": None}, "PKCE"),
        ("resource", "https://other.example.com/mcp", "metadata is about"),
    ],
)
async def test_a_doubtful_login_redeems_no_code(provider, operator, fault, value, reason):
    setattr(operator.server if fault == "resource" else provider, fault, value)
    status, said = await operator.login()
    assert (status, provider.asked("/token")) == (1, [])
    assert reason in said and "shown" not in said
