"""Real servers of both eras on one URL, and real browsers behind handles, from the official Python client."""

import asyncio
import json
import shutil

import psutil
import pytest
from aiohttp import web
from mcp import Client

from tests.interop import sdk
from tests.support import MODERN, eventually, peers, text_of

pytestmark = pytest.mark.interop


def official_client(url, mode=MODERN):
    return Client(url, mode=mode, elicitation_callback=sdk.elicit, sampling_callback=sdk.sample)


async def text_from(client, tool, **arguments):
    result = await client.call_tool(tool, arguments)
    return text_of(result.model_dump(mode="json", by_alias=True))


@pytest.fixture(scope="module")
async def mixed_fleet(module_lab, tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    (folder / "note.txt").write_text("from the disk")
    hung = await module_lab.server()
    hung.intercept = lambda http, body: asyncio.Future()
    backends = {
        "hung": hung,
        "everything": module_lab.peer(peers.everything("http")),
        "files": {"command": peers.npm_program("mcp-server-filesystem", folder)},
        "modern": module_lab.peer(peers.typescript_server("modern")),
    }
    return await module_lab.gateway(backends), folder


@pytest.mark.parametrize("mode", [MODERN, "legacy"])
async def test_one_client_uses_three_servers_while_a_fourth_hangs(mixed_fleet, mode):
    gateway, folder = mixed_fleet
    async with official_client(gateway.url, mode) as client:
        note = await text_from(client, "files_read_text_file", path=str(folder / "note.txt"))
        assert note == "from the disk"
        assert "from the user" in await text_from(client, "everything_trigger-elicitation-request")
        assert "from the model" in await text_from(client, "everything_trigger-sampling-request", prompt="?")
        assert "from the user" in await text_from(client, "modern_test_elicitation", message="?")
        assert "from the model" in await text_from(client, "modern_test_sampling", prompt="?")

        link = (await client.call_tool("everything_get-resource-links", {"count": 1})).content[-1]
        assert (await client.read_resource(str(link.uri))).contents
        assert (await client.read_resource("test://static-text")).contents
        assert (await client.get_prompt("everything_simple-prompt")).messages

        listed = await client.list_tools()
        assert {tool.name.partition("_")[0] for tool in listed.tools} == {"everything", "files", "modern"}
        assert [absent["backend"] for absent in listed.meta["eragate/unavailable"]] == ["hung"]
    assert await gateway.metric("eragate_merge_absences_total", backend="hung")


@pytest.fixture
async def site():
    """The origin of pages that are titled by their path."""

    async def page(request):
        return web.Response(text=f"<title>Page {request.path.strip('/')}</title>", content_type="text/html")

    runner = web.ServerRunner(web.Server(page), shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    await runner.cleanup()


def playwright(folder):
    chromium = shutil.which("chromium")
    assert chromium, "this test needs Chromium on PATH, as `apt-get install chromium` provides it"
    only_loopback = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
    config = folder / "playwright.json"
    config.write_text(json.dumps({"browser": {"launchOptions": {"args": only_loopback}}}))
    flags = ["--isolated", "--headless", "--no-sandbox", "--executable-path", chromium, "--config", config]
    return {"command": peers.npm_program("playwright-mcp", *flags), "cwd": str(folder)}


def browsers_of(gateway):
    """The main process of each browser."""
    with_pipe = [child for child in gateway.children() if "--remote-debugging-pipe" in command_of(child)]
    return [child for child in with_pipe if "--type=" not in command_of(child)]


def command_of(process):
    try:
        return " ".join(process.cmdline())
    except psutil.NoSuchProcess:
        return ""


async def test_two_conversations_drive_two_browsers(lab, site, tmp_path):
    gateway = await lab.gateway({"web": playwright(tmp_path) | {"sessions": "handles"}})
    async with official_client(gateway.url) as client:

        async def visit(page):
            handle = (await client.call_tool("open_workspace", {})).structured_content
            await text_from(client, "browser_navigate", url=f"{site}/{page}", **handle)
            await evaluate(handle, f"window.note = 'of {page}'")
            return handle

        async def evaluate(handle, script):
            return await text_from(client, "browser_evaluate", function=f"() => {script}", **handle)

        first, second = await asyncio.gather(visit("one"), visit("two"))
        assert len(browsers_of(gateway)) == 2
        state = "`${document.title} ${window.note}`"
        assert "Page one of one" in await evaluate(first, state)
        assert "Page two of two" in await evaluate(second, state)

        await text_from(client, "close_workspace", **first)
        await eventually(lambda: len(browsers_of(gateway)) == 1)
        assert (await client.call_tool("browser_snapshot", first)).is_error
        assert "Page two of two" in await evaluate(second, state)
