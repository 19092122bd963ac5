"""The probe against servers on the official SDKs."""

import pytest

from tests.support import LEGACY, MODERN, peers
from tests.support.cli import eragate

pytestmark = pytest.mark.interop


async def probe(backend):
    ended = await eragate(
        "probe", "--json", *([backend["url"]] if "url" in backend else ["--", *backend["command"]])
    )
    assert ended.status == 0, ended
    found = ended.json
    return found, {offer["revision"] for offer in found["revisions"] if offer["agreed"]}


@pytest.mark.parametrize(
    ("transport", "sessions"), [("http", "header"), ("sse", "stream"), ("stdio", "process")]
)
async def test_server_everything(lab, transport, sessions):
    found, agreed = await probe(lab.peer(peers.everything(transport)))
    assert (found["era"], agreed) == ("legacy", set(LEGACY))
    assert (found["transport"], found["sessions"]) == (transport, sessions)
    assert {"tools", "prompts", "resources", "logging", "tasks"} <= found["capabilities"].keys()
    assert [use["feature"] for use in found["deprecated"]] == ["http+sse"] * (transport == "sse") + [
        "logging"
    ]
    assert list(found["quirks"]) == ["odd_session_refusal"] * (transport == "http")


@pytest.mark.parametrize(("mode", "sessions"), [("http", "header"), ("stateless", "none")])
async def test_python_sdk_1(lab, mode, sessions):
    found, agreed = await probe(lab.peer(peers.python_server(1, mode)))
    assert (found["era"], agreed, found["sessions"]) == ("legacy", set(LEGACY), sessions)
    assert found["lists"][0] == {"method": "tools/list", "items": 3, "ttl_ms": None, "cache_scope": None}


async def test_a_modern_server(lab):
    found, agreed = await probe(lab.peer(peers.typescript_server("modern")))
    assert (found["era"], agreed, found["sessions"], found["quirks"]) == ("modern", {MODERN}, "none", {})
    assert all(listing["cache_scope"] in ("private", "public") for listing in found["lists"])


async def test_a_server_of_both_eras(lab):
    found, agreed = await probe(lab.peer(peers.python_server(2, "http")))
    assert (found["era"], agreed) == ("both", {MODERN, *LEGACY})
