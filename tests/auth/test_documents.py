"""The address guard. The resolver is a stub, and only the test's own loopback listener is ever dialled."""

import asyncio
import contextlib
import socket

import pytest
from aiohttp.abc import AbstractResolver

from gateway.auth.bridge import documents
from gateway.auth.bridge.documents import Documents, PublicOnly
from gateway.auth.oauth import OAuthError

PUBLIC = ["93.184.215.14", "2606:2800:21f:cb07::1", "64:ff9b::5db8:d70e"]
NOT_PUBLIC = [
    *("127.0.0.1", "0.0.0.0", "10.1.2.3", "172.16.0.1", "192.168.1.1", "169.254.1.1", "100.64.0.1"),
    *("192.0.0.100", "198.18.0.1", "224.0.0.1", "255.255.255.255", "::1", "::", "fd00::1", "fe80::1%1"),
    *("fec0::1", "ff02::1", "::ffff:10.0.0.1", "::10.0.0.1", "64:ff9b::a00:1", "2002:a00:1::", "2001::1"),
]


class Stub(AbstractResolver):
    def __init__(self, *addresses):
        self.addresses = addresses

    async def resolve(self, host, port=0, family=socket.AF_INET):
        common = {"hostname": host, "port": port, "family": socket.AF_INET, "proto": 0, "flags": 0}
        return [common | {"host": address} for address in self.addresses]

    async def close(self):
        pass


@pytest.fixture
async def silent():
    """The port of a listener that never answers, and the connections that it got."""
    connections = []
    listener = await asyncio.start_server(lambda _, writer: connections.append(writer), "127.0.0.1", 0)
    with contextlib.closing(listener):
        yield listener.sockets[0].getsockname()[1], connections
    for writer in connections:
        writer.close()


async def test_public_addresses_pass():
    assert [found["host"] for found in await PublicOnly(Stub(*PUBLIC)).resolve("app.test")] == PUBLIC


@pytest.mark.parametrize("address", NOT_PUBLIC)
async def test_one_other_address_spoils_the_name(address):
    with pytest.raises(OAuthError, match="public address"):
        await PublicOnly(Stub(PUBLIC[0], address)).resolve("app.test")


@pytest.mark.parametrize("host", ["app.test", "127.0.0.1", "2130706433", "0x7f.0.0.1", "[::ffff:127.0.0.1]"])
async def test_a_private_host_is_not_dialled(silent, host):
    port, connections = silent
    with pytest.raises(OAuthError, match="public address"):
        await Documents(["listed.test"], lambda: Stub("127.0.0.1")).get(f"https://{host}:{port}/client.json")
    assert connections == []


async def test_a_listed_host_is_dialled_once_and_not_waited_for(silent, monkeypatch):
    port, connections = silent
    monkeypatch.setattr(documents, "TIMEOUT", 0.5)
    fetcher = Documents(["listed.test"], lambda: Stub("127.0.0.1"))
    fetches = (fetcher.get(f"https://listed.test:{port}/client.json") for _ in range(5))
    for error in await asyncio.gather(*fetches, return_exceptions=True):
        assert "did not answer within 0.5 s" in str(error)
    assert len(connections) == 1


@pytest.mark.parametrize(
    "url",
    ["http://{}/c", "https://{}", "https://{}/", "https://u@{}/c", "https://{}/c#f", "https://{}/a/../c"],
)
async def test_a_url_that_is_no_client_id_is_not_dialled(silent, url):
    port, connections = silent
    with pytest.raises(OAuthError, match="a client_id URL"):
        await Documents(["127.0.0.1"]).get(url.format(f"127.0.0.1:{port}"))
    assert connections == []
