"""The official clients, Chromium and npm's oidc-provider, with the gateway between them."""

import asyncio
import json
import shutil

import pytest
from aiohttp import web
from playwright.async_api import async_playwright

from tests.auth.kit import MARKUP, attempt
from tests.interop.sdk import SCRIPTS
from tests.support import peers, text_of
from tests.support.identity import CLIENT_ID, CLIENT_SECRET, Site, log_in

pytestmark = pytest.mark.interop


class Landing(Site):
    async def handle(self, request):
        return web.Response(text="Done")


@pytest.fixture(scope="module")
def client():
    """The gateway's registration at the provider."""
    with peers.listening(peers.node(peers.SERVERS / "openid.cjs", CLIENT_ID, CLIENT_SECRET)) as issuer:
        yield {"issuer": issuer, "client_id": CLIENT_ID, "client_secret": CLIENT_SECRET}


@pytest.fixture(scope="module")
async def browser():
    async with async_playwright() as playwright:
        yield await playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
async def page(browser):
    async with await browser.new_context() as context:
        yield await context.new_page()


async def log_in_as(page, user):
    await page.fill("input[name=user]", user)
    await page.click("button")
    await page.wait_for_url("**/callback?*")


@pytest.mark.parametrize("major, registration", [("1", "dcr"), ("2", "cimd")])
async def test_an_official_client_logs_in_through_the_bridge(
    lab, client, documents, page, major, registration
):
    server = await lab.server("2025-06-18")
    bridge = client | {"scopes": "offline_access", "private_document_hosts": "127.0.0.1"}
    gateway = await lab.gateway(
        {"main": server.backend(identity_header="X-User")}, auth={"bridge": bridge}, env=documents.trust
    )
    back = (await lab.enter_async_context(Landing())).url + "/callback"
    document = [documents.publish(client_name=MARKUP)] if registration == "cimd" else []
    command = peers.node(SCRIPTS / "oauth.cjs", major, gateway.url, MARKUP, back, *document)
    pipe = asyncio.subprocess.PIPE
    sdk = await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe)
    lab.callback(lambda: sdk.returncode is None and sdk.kill())

    await page.goto((await sdk.stdout.readline()).decode())
    assert await page.inner_text("#client") == MARKUP
    assert await page.locator("img, script").count() == 0
    assert await page.title() == "Allow access?"
    assert await page.inner_text("#destination") == "127.0.0.1"
    assert await page.is_visible(".warning")
    await page.get_by_role("button", name="Allow").click()
    await log_in_as(page, "ann")

    printed, _ = await sdk.communicate(page.url.encode() + b"\n")
    assert [text_of(result) for result in json.loads(printed)] == ["logged in", "refreshed"]
    assert [call.headers["X-User"] for call in server.ledger.requests("tools/call")] == ["ann", "ann"]
    for grant in ("authorization_code", "refresh_token"):
        assert (
            await gateway.metric("eragate_bridge_grants_total", registration=registration, grant=grant) == 1
        )


async def test_one_gateway_gets_tokens_that_another_accepts(lab, client, page, tmp_path):
    server = await lab.server()
    inner = await lab.gateway(
        {"main": server.backend(identity_header="X-User")},
        auth={"jwt": {"issuer": client["issuer"]}, "scopes": "mcp"},
    )
    backends = {
        "machine": {"url": inner.url, "oauth": client | {"grant": "client_credentials", "scopes": "mcp"}},
        "person": {"url": inner.url, "oauth": {"grant": "login"}},
    }
    outer = await lab.gateway(backends, state_dir=str(tmp_path))

    async def visit(url):
        await page.goto(url)
        await log_in_as(page, "bob")

    status, said = await log_in(outer.config_file, "person", visit=visit)
    assert status == 0 and "no refresh token" not in said
    for name in backends:
        assert (await attempt(lab, f"{outer.url}/{name}")).result
    assert [call.headers["X-User"] for call in server.ledger.requests("tools/call")] == [CLIENT_ID, "bob"]
