import pytest

from tests.support import MODERN, Lab


@pytest.fixture(scope="session")
async def gateway(tmp_path_factory):
    """One gateway for all tests that do not stop it. Each gives it a configuration of its own."""
    async with Lab(tmp_path_factory) as lab:
        yield await lab.gateway({"vacant": {"command": ["true"]}})


@pytest.fixture
async def through(lab, gateway):
    """Puts a server behind the gateway as its new backend "main", and connects a client to it.

    `await through.again(...)` connects a further client.
    """
    clients = []

    async def again(revision=MODERN, transport="http", *, caller=None, **options):
        headers = {"Authorization": f"Bearer {caller}"} if caller else {}
        clients.append(
            await lab.client(gateway.url + "/main", revision, transport, headers=headers, **options)
        )
        return clients[-1]

    async def through(server, revision=MODERN, *, limits=None, **settings):
        assert await gateway.reload(
            {"backends": {"main": server.backend(**settings)}, "limits": limits or {}}
        )
        assert not gateway.logged("crash") + gateway.logged("text")
        gateway.logs.clear()
        return await again(revision)

    through.again = again
    yield through
    for client in clients:
        if getattr(client, "session_id", None):
            await client.delete()
