"""The HTTP client, against servers that write raw bytes."""

import asyncio

import aiohttp
import pytest
from yarl import URL

from gateway.backends.transports.wire import Wire
from tests.support import text_of

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"


@pytest.fixture
async def raw(lab):
    """Starts a server that answers each request's head with these bytes. Gives a way to post to it."""

    async def raw(reply, *, hang_up=False):
        async def serve(reader, writer):
            post.connections.append(writer)
            lab.callback(writer.transport.abort)
            while line := await reader.readline():
                if line == b"\r\n":
                    writer.write(reply)
                    if hang_up:
                        writer.close()
                    if post.stops_reading:
                        return

        async def post(body=b"", **headers):
            return await wire.request("POST", url, {"host": "test", **headers}, body, True)

        post.connections, post.stops_reading = [], False
        server = await asyncio.start_server(serve, "127.0.0.1", 0)
        lab.callback(server.close)
        url = URL(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/mcp")
        wire = Wire(url, connect_timeout=5)
        lab.push_async_callback(wire.close)
        return post

    return raw


async def body_of(response):
    body = b""
    while piece := await response.read():
        body += piece
    return body


@pytest.mark.parametrize(
    ("reply", "body", "connections"),
    [
        (OK, b"ok", 1),
        (b"HTTP/1.1 103 Early Hints\r\n\r\nHTTP/1.1 100 Continue\r\n\r\n" + OK, b"ok", 1),
        (b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\no\r\n1\r\nk\r\n0\r\n\r\n", b"ok", 1),
        (b"HTTP/1.1 204 No Content\r\n\r\n", b"", 1),
        (OK.replace(b"OK", b"OK\r\nConnection: close"), b"ok", 3),
        (OK + OK.replace(b"ok", b"no"), b"ok", 3),
    ],
    ids=["plain", "interim", "chunked", "empty", "close", "one too many"],
)
async def test_a_connection_is_reused_only_when_it_is_clean(raw, reply, body, connections):
    post = await raw(reply)
    assert [await body_of(await post()) for _ in range(3)] == [body] * 3
    assert len(post.connections) == connections


async def test_a_body_may_end_with_the_connection(raw):
    post = await raw(b"HTTP/1.0 200 OK\r\n\r\nok", hang_up=True)
    assert await body_of(await post()) == b"ok"


@pytest.mark.parametrize("reply", [b"", b"SSH-2.0-OpenSSH\r\n\r\n", OK[:20], OK[:-1]], ids=repr)
async def test_a_broken_response_is_an_error(raw, reply):
    post = await raw(reply, hang_up=True)
    with pytest.raises(aiohttp.ClientError):
        await body_of(await post())


async def test_an_answer_before_the_whole_request_costs_the_connection(raw):
    post = await raw(OK)
    post.stops_reading = True
    assert [await body_of(await post(b"x" * 2**25)) for _ in range(2)] == [b"ok", b"ok"]
    assert len(post.connections) == 2


async def test_closing_a_response_wakes_its_reader(raw):
    response = await (await raw(OK[:-2]))()
    reading = asyncio.create_task(response.read())
    await asyncio.sleep(0)
    response.close()
    with pytest.raises(aiohttp.ClientError):
        await reading


@pytest.mark.parametrize("value", ["a\r\nx-more: 1", "a\nb", "a\rb", "a\0"], ids=repr)
async def test_a_header_cannot_break_out_of_its_line(raw, value):
    post = await raw(OK)
    with pytest.raises(ValueError, match="line break"):
        await post(tenant=value)
    assert not post.connections


@pytest.mark.parametrize("transport", ["http", "sse"])
async def test_a_login_in_the_url_is_sent_in_place_of_the_client_s(lab, transport):
    server = await lab.server("2024-11-05", transport=transport)
    url = server.backend()["url"].replace("//", "//ann:p%40ss@")
    gateway = await lab.gateway({"main": {"url": url}})
    client = await lab.client(gateway.url, headers={"Authorization": "Bearer the-client-s"})
    assert text_of(await client.call("echo", text="in")) == "in"
    assert server.ledger.requests("tools/call")[0].headers.getall("Authorization") == ["Basic YW5uOnBAc3M="]


async def test_what_a_server_says_on_an_idle_connection_answers_no_request(raw):
    post = await raw(OK)
    assert await body_of(await post()) == b"ok"
    post.connections[0].write(OK.replace(b"ok", b"no"))
    await post.connections[0].drain()
    await asyncio.sleep(0.01)  # a turn of the loop, in which the client reads it
    assert [await body_of(await post()) for _ in range(2)] == [b"ok", b"ok"]


async def test_a_broken_chunk_wakes_the_reader(raw):
    post = await raw(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nok\r\n")
    response = await post()
    assert await response.read() == b"ok"
    post.connections[0].write(b"no length\r\n")
    with pytest.raises(aiohttp.ClientError):
        await response.read()


async def test_a_refused_large_request_costs_the_connection(raw):
    """It may be stuck beneath TLS, where nothing shows it."""
    post = await raw(b"HTTP/1.1 413 Too Large\r\nContent-Length: 0\r\n\r\n")
    post.stops_reading = True
    assert [(await post(b"x" * 70_000)).status for _ in range(2)] == [413, 413]


async def test_two_sessions_use_different_ids(lab):
    server = await lab.server()
    gateway = await lab.gateway(server)
    for caller in ("ann", "bob"):
        await (await lab.client(gateway.url, headers={"Authorization": caller})).call("echo")
    assert len({request.id for request in server.ledger.requests("tools/call")}) == 2
