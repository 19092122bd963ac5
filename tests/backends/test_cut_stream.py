import asyncio

from tests.support import eventually, text_of


async def test_a_call_just_after_the_get_stream_was_cut_is_still_asked(lab):
    server = await lab.server(asks_on="get")
    client = await lab.client((await lab.gateway(server)).url)
    streams = []

    async def slow_to_open(http, body):
        if http.method == "GET":
            await asyncio.sleep(0.05)
            streams.append(http.transport)

    server.intercept = slow_to_open
    await client.call("echo")
    for _ in range(5):  # the pause before the stream is reopened grows with each cut
        await eventually(lambda: all(session.stream for session in server.sessions.values()))
        while streams:
            streams.pop().abort()
        await eventually(lambda: not any(session.stream for session in server.sessions.values()))
        assert text_of(await client.call("ask", text="tea?")) == "kit: tea?"
