"""The tasks of 2025-11-25 and the tasks extension translate both ways."""

import pytest

from tests.support import LEGACY, META, MODERN, TASKS, eventually, text_of

BACKENDS = {"legacy": {}, "modern": {"revision": MODERN}, "old": {"revision": "2025-06-18"}}
WITH_TASKS = {"elicitation": {}, "extensions": {TASKS: {}}}
both_eras = pytest.mark.parametrize("backend", ["legacy", "modern"])


async def reaches(client, task, status):
    async def polled():
        state = await client.request("tasks/get", task)
        return state["status"] == status and state

    return await eventually(polled, f"the task is {status}")


async def start(client, **arguments):
    params = {"name": "research", "arguments": arguments}
    if client.revision == MODERN:
        created = await client.request("tools/call", params)
        assert created["resultType"] == "task"
        assert {"status", "createdAt", "lastUpdatedAt", "ttlMs"} <= created.keys()
    else:
        created = (await client.request("tools/call", {**params, "task": {"ttl": 60_000}}))["task"]
    return {"taskId": created["taskId"]}


@pytest.mark.parametrize("backend", BACKENDS)
async def test_tasks_are_advertised_in_the_client_s_own_terms_and_only_if_the_backend_has_them(
    connect, backend
):
    for revision in (*LEGACY[2:], MODERN):
        capabilities = (await (await connect(backend, revision)).discover())["capabilities"]
        assert ("tasks" in capabilities) == (backend != "old" and revision == LEGACY[-1])
        assert (TASKS in capabilities.get("extensions", {})) == (backend != "old" and revision == MODERN)


@both_eras
async def test_a_modern_client_polls_a_task_through_a_question_to_its_result(fleet, connect, backend):
    client = await connect(backend, capabilities=WITH_TASKS)
    task = await start(client, gate="go", kind="elicitation")
    await reaches(client, task, "working")
    fleet[backend].gates["go"].set()
    asking = await reaches(client, task, "input_required")
    await client.request("tasks/update", task | await client.answers_to(asking))
    done = await reaches(client, task, "completed")
    assert (text_of(done["result"]), done["taskId"]) == ("kit: ?", task["taskId"])
    assert fleet[backend].ledger.runs == ["research"]


@both_eras
async def test_a_legacy_client_follows_a_task_through_a_question_to_its_result(fleet, connect, backend):
    client = await connect(backend, LEGACY[-1])
    listed = {tool["name"]: tool for tool in (await client.request("tools/list"))["tools"]}
    assert listed["research"]["execution"]["taskSupport"] in ("optional", "required")
    task = await start(client, kind="elicitation")
    await reaches(client, task, "input_required")
    result = await client.request("tasks/result", task)
    assert text_of(result) == "kit: ?"
    assert result["_meta"][META + "related-task"] == task
    assert client.asks[0]["params"]["_meta"][META + "related-task"] == task
    await reaches(client, task, "completed")
    if "list" in client.initialized["capabilities"]["tasks"]:
        assert [each["taskId"] for each in (await client.request("tasks/list"))["tasks"]] == [task["taskId"]]


@both_eras
async def test_a_failed_task_keeps_its_error(connect, backend):
    modern, legacy = await connect(backend, capabilities=WITH_TASKS), await connect(backend, LEGACY[-1])
    assert (await reaches(modern, await start(modern, code=42), "failed"))["error"]["code"] == 42
    assert (await legacy.send("tasks/result", await start(legacy, code=42))).error.code == 42


@both_eras
@pytest.mark.parametrize("revision", [LEGACY[-1], MODERN])
async def test_cancelling_a_task_stops_it_at_the_backend(fleet, connect, backend, revision):
    client = await connect(backend, revision, capabilities=WITH_TASKS if revision == MODERN else None)
    task = await start(client, gate="never")
    await fleet[backend].wait_running("research")
    await client.request("tasks/cancel", task)
    await reaches(client, task, "cancelled")
    await eventually(lambda: any(request.task_id for request in fleet[backend].ledger.cancelled))


@both_eras
@pytest.mark.parametrize("revision", ["2025-06-18", LEGACY[-1], MODERN])
async def test_a_client_that_uses_no_tasks_gets_the_result_of_a_task_only_tool(
    fleet, connect, backend, revision
):
    client = await connect(backend, revision)
    assert text_of(await client.call("research", kind="elicitation")) == "kit: ?"
    assert (await client.send("tools/call", {"name": "research", "arguments": {"code": 42}})).error.code == 42
    assert fleet[backend].ledger.runs == ["research"] * 2


@both_eras
async def test_leaving_a_call_that_hides_a_task_cancels_the_task(fleet, connect, backend):
    client = await connect(backend)
    call = client.start(client.call("research", gate="never"))
    ledger = fleet[backend].ledger
    await eventually(lambda: ledger.requests("tasks/get") or ledger.requests("tasks/result"))
    call.cancel()
    await eventually(lambda: any(request.task_id for request in ledger.cancelled))


@both_eras
async def test_task_methods_need_the_capability_and_a_known_id(connect, backend):
    unknown = {"taskId": "made-up"}
    assert (await (await connect(backend)).send("tasks/get", unknown)).error.code == -32021
    assert (
        await (await connect(backend, capabilities=WITH_TASKS)).send("tasks/get", unknown)
    ).error.code == -32602
    assert (await (await connect(backend, LEGACY[-1])).send("tasks/get", unknown)).error.code == -32602


@both_eras
async def test_a_task_belongs_to_its_caller(connect, backend):
    owner = await connect(backend, capabilities=WITH_TASKS)
    other = await connect(backend, capabilities=WITH_TASKS, caller="bob")
    task = await start(owner)
    for method in ("tasks/get", "tasks/cancel"):
        assert (await other.send(method, task)).error.code == -32602
    await reaches(owner, task, "completed")


@both_eras
async def test_a_modern_client_s_leftover_task_parameter_makes_no_task(fleet, connect, backend):
    params = {"name": "echo", "arguments": {"text": "plain"}, "task": {"ttl": 1000}}
    assert text_of(await (await connect(backend)).request("tools/call", params)) == "plain"
    if backend == "legacy":
        assert "task" not in fleet[backend].ledger.requests("tools/call")[0].params


@pytest.mark.parametrize(("backend", "revision"), [("old", LEGACY[-1]), ("legacy", "2025-06-18")])
async def test_a_session_that_was_offered_no_tasks_has_no_task_methods(connect, backend, revision):
    client = await connect(backend, revision)
    assert (await client.send("tasks/list")).error.code == -32601


@both_eras
async def test_an_answer_names_the_backend_s_task_and_never_the_gateway_s(fleet, connect, backend):
    client = await connect(backend, LEGACY[-1])

    async def naming_the_task(method, params):
        return {"action": "accept", "content": {"answer": "yes"}, "_meta": params["_meta"]}

    client.answer = naming_the_task
    await client.request("tasks/result", await start(client, kind="elicitation"))
    ledger = fleet[backend].ledger
    named = ledger.answers[0]["result"].get("_meta", {}).get(META + "related-task")
    assert named == (ledger.requests("tasks/result")[0].params if backend == "legacy" else None)
