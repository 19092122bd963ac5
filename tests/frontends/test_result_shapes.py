"""What a client's revision lacks arrives as the nearest thing that keeps the information."""

import json

import pytest
from jsonschema import validate

from tests.support import LEGACY, MODERN, REVISIONS, RpcError, text_of, text_result
from tests.support.catalog import AUDIO, IMAGE, LINK, LOGIN_URL

BACKENDS = {"legacy": {}, "modern": {"revision": MODERN}, "oldest": {"revision": LEGACY[0]}}
both_eras = pytest.mark.parametrize("backend", ["legacy", "modern"])


@both_eras
@pytest.mark.parametrize("revision", REVISIONS)
async def test_audio_links_and_structure_survive_in_every_revision(connect, backend, revision):
    result = await (await connect(backend, revision)).call("rich")
    assert IMAGE in result["content"]
    assert (AUDIO in result["content"]) == (revision >= "2025-03-26")
    assert (LINK in result["content"]) == (revision >= "2025-06-18")
    flat = json.dumps(result).replace(" ", "")
    assert AUDIO["data"] in flat
    assert flat.count(LINK["uri"]) >= 2
    assert "[1,2,3]" in flat


async def test_prompts_degrade_too(fleet, connect):
    async def get(request):
        return {"messages": [{"role": "user", "content": content} for content in (AUDIO, LINK)]}

    fleet["legacy"].handlers["prompts/get"] = get
    audio, link = (await (await connect("legacy", LEGACY[0])).request("prompts/get", {"name": "any"}))[
        "messages"
    ]
    assert AUDIO["data"] in json.dumps(audio)
    assert LINK["uri"] in link["content"]["text"]


@pytest.mark.parametrize("revision", ["2025-06-18", "2025-11-25"])
@pytest.mark.parametrize(("kind", "value"), [("array", [1]), ("string", "x"), ("null", None)])
async def test_structure_that_is_no_object_still_matches_the_listed_schema(
    fleet, connect, revision, kind, value
):
    @fleet["modern"].tool(outputSchema={"$ref": "#/$defs/it", "$defs": {"it": {"type": kind}}})
    async def shaped(request):
        return text_result("done", structuredContent=value)

    client = await connect("modern", revision)
    listed = (await client.request("tools/list"))["tools"][-1]
    structured = (await client.call("shaped"))["structuredContent"]
    assert list(structured.values()) == [value]
    validate(structured, listed["outputSchema"])


@both_eras
async def test_newer_form_fields_reach_a_2025_06_18_client_and_answers_keep_their_types(
    fleet, connect, backend
):
    choices = [{"const": "r", "title": "Red"}, {"const": "g", "title": "Green"}]
    fields = {
        "one": {"type": "string", "oneOf": choices},
        "many": {"type": "array", "items": {"anyOf": choices}},
    }

    async def fill(method, params):
        shown = params["requestedSchema"]["properties"]
        assert (shown["one"]["enum"], shown["one"]["enumNames"]) == (["r", "g"], ["Red", "Green"])
        assert [shown[box]["title"] for box in ("many.r", "many.g")] == ["many: Red", "many: Green"]
        return {"action": "accept", "content": {"one": "g", "many.r": True, "many.g": True}}

    client = await connect(backend, "2025-06-18")
    client.answer = fill
    await client.call("ask", schema={"type": "object", "properties": fields})
    assert fleet[backend].ledger.answers[0]["result"]["content"] == {"one": "g", "many": ["r", "g"]}


async def test_a_url_question_gets_an_id_for_a_legacy_client(connect):
    client = await connect("modern", "2025-11-25")
    assert text_of(await client.call("ask", kind="url")) == "accept"
    assert client.asks[0]["params"]["elicitationId"]


async def test_error_32042_stays_an_error_for_a_client_that_knows_it(connect):
    error = (await (await connect("legacy", "2025-11-25")).send("tools/call", {"name": "login"})).error
    assert (error.code, error.data["elicitations"][0]["url"]) == (-32042, LOGIN_URL)


@pytest.mark.parametrize("revision", LEGACY[:3])
async def test_error_32042_tells_an_older_client_the_url(connect, revision):
    reply = await (await connect("legacy", revision, capabilities={})).send("tools/call", {"name": "login"})
    assert LOGIN_URL in reply.error.message


async def test_error_32042_becomes_a_form_for_a_client_from_before_url_mode(connect):
    client = await connect("legacy", "2025-06-18")
    assert text_of(await client.call("login")) == "logged in"
    assert LOGIN_URL in client.asks[0]["params"]["message"]


@both_eras
async def test_a_question_that_the_revision_lacks_is_an_error_that_says_so(connect, backend):
    client = await connect(backend, "2025-03-26")
    assert "elicitation" in (await client.send("tools/call", {"name": "ask"})).error.message
    assert not client.asks


@pytest.mark.parametrize("revision", ["2025-06-18", "2025-11-25", MODERN])
async def test_only_a_client_that_knows_elicitation_ids_hears_that_one_is_complete(fleet, connect, revision):
    @fleet["legacy"].tool
    async def visited(request):
        request.notify("notifications/elicitation/complete", elicitationId="login-1")
        return text_result("done")

    client = await connect("legacy", revision)
    await client.call("visited")
    assert bool(client.notified("notifications/elicitation/complete")) == (revision == "2025-11-25")


@pytest.mark.parametrize("content", [AUDIO, [AUDIO], [IMAGE, IMAGE]])
async def test_a_sample_that_the_server_cannot_take_is_an_error_that_says_so(connect, content):
    client = await connect("oldest")

    async def sample(method, params):
        return {"role": "assistant", "model": "m", "content": content}

    client.answer = sample
    with pytest.raises(RpcError, match="A 2024-11-05 server takes"):
        await client.call("ask", kind="sampling")
