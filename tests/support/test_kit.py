"""The kit against itself, with no gateway: a failure elsewhere is then the gateway's."""

import pytest

from tests.support import LEGACY, MODERN, REVISIONS, TASKS, eventually, schema, text_of

PEERS = [
    *((revision, transport, {}) for revision in REVISIONS for transport in ("http", "stdio")),
    (LEGACY[0], "sse", {}),
    (LEGACY[-1], "http", {"replies": "json"}),
    (LEGACY[-1], "http", {"asks_on": "get"}),
    (LEGACY[-1], "http", {"session_ids": False}),
]


@pytest.mark.parametrize(("revision", "transport", "options"), PEERS, ids=str)
async def test_clients_and_servers_of_one_revision_agree(lab, revision, transport, options):
    server = await lab.server(revision, transport, **options)
    client = await lab.client(server.command if transport == "stdio" else server.url, revision, transport)

    assert "tools" in (await client.discover())["capabilities"]
    assert "echo" in await client.tool_names()
    assert text_of(await client.call("rich")) == "rich"
    answers = await client.call("ask", kinds=["sampling", "roots"], rounds=2, meta={"progressToken": 1})
    assert text_of(answers).split("\n") == ["kit: ?", "file:///kit"] * 2
    await client.wait_notified("notifications/progress", 2)

    await client.listen(resourceSubscriptions=["test://note"])
    server.announce("notifications/resources/updated", uri="test://note")
    await client.wait_notified("notifications/resources/updated")

    hanging = client.start(client.call("hang"))
    await server.wait_running("hang")
    hanging.cancel()
    await eventually(lambda: server.ledger.cancelled)
    assert server.ledger.runs == ["rich", "ask", "hang"]


async def test_a_legacy_task_asks_and_completes(lab):
    client = await lab.client((await lab.server()).url, LEGACY[-1])
    params = {"name": "research", "arguments": {"kind": "elicitation"}, "task": {}}
    task = {"taskId": (await client.request("tools/call", params))["task"]["taskId"]}
    assert text_of(await client.request("tasks/result", task)) == "kit: ?"
    assert (await client.request("tasks/get", task))["status"] == "completed"


async def test_a_modern_task_asks_and_completes(lab):
    server = await lab.server(MODERN)
    client = await lab.client(server.url, capabilities={"elicitation": {}, "extensions": {TASKS: {}}})
    task = {"taskId": (await client.call("research", kind="elicitation"))["taskId"]}
    await client.request(
        "tasks/update", task | await client.answers_to(await client.request("tasks/get", task))
    )
    assert text_of((await client.request("tasks/get", task))["result"]) == "kit: ?"


async def test_a_server_restarts_on_its_port_without_its_sessions(lab):
    server = await lab.server()
    client = await lab.client(server.url, LEGACY[-1])
    await server.stop()
    await server.start()
    assert (await client.send("ping")).status == 404


@pytest.mark.skipif(not schema.DIRECTORY, reason=schema.WHY_SKIPPED)
@pytest.mark.parametrize(
    ("revision", "method", "message"),
    [
        (MODERN, "tools/list", {"id": 1, "result": {"resultType": "complete", "tools": []}}),
        (MODERN, "resources/read", {"id": 1, "error": {"code": -32002, "message": ""}}),
        (
            LEGACY[0],
            "tools/call",
            {"id": 1, "result": {"content": [{"type": "audio", "data": "", "mimeType": ""}]}},
        ),
        (LEGACY[1], None, {"id": 1, "method": "elicitation/create", "params": {}}),
        (LEGACY[2], None, {"method": "notifications/progress", "params": {"progress": 1}}),
    ],
)
def test_the_schema_check_finds_what_a_revision_lacks(revision, method, message):
    assert list(schema.problems(revision, {"jsonrpc": "2.0", **message}, {"method": method}))
