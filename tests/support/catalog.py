"""The tools, prompts and resources that every scripted server starts with."""

import asyncio
import json
from collections.abc import Callable
from typing import NamedTuple

from .wire import MODERN, TASKS, RpcError, text_result

TOOLS, PROMPTS, RESOURCES = {}, {}, {}
LISTS = ("tools/list", "prompts/list", "resources/list", "resources/templates/list")
AUDIO = {"type": "audio", "data": "UklGRg==", "mimeType": "audio/wav"}
IMAGE = {"type": "image", "data": "iVBORw==", "mimeType": "image/png"}
LINK = {"type": "resource_link", "uri": "test://note", "name": "note"}
FORM = {"type": "object", "properties": {"answer": {"type": "string"}}}
LOGIN_URL = "https://login.example.com/start"


class Entry(NamedTuple):
    definition: dict
    handler: Callable


def registrar(table, **definition):
    def register(handler):
        fields = {"name": handler.__name__, "description": handler.__doc__ or "For tests.", **definition}
        table[fields.get("uri", fields["name"])] = Entry(fields, handler)
        return handler

    return register


def tool(**definition):
    return registrar(TOOLS, **definition)


def capabilities(revision):
    declared = {
        "tools": {"listChanged": True},
        "prompts": {"listChanged": True},
        "resources": {"listChanged": True, "subscribe": True},
        "logging": {},
    }
    if revision >= "2025-03-26":
        declared["completions"] = {}
    if revision == "2025-11-25":
        declared["tasks"] = {"list": {}, "cancel": {}, "requests": {"tools": {"call": {}}}}
    if revision == MODERN:
        declared["extensions"] = {TASKS: {}}
    return declared


def absent_methods(revision):
    if revision == MODERN:
        sessions = {"initialize", "ping", "logging/setLevel", "resources/subscribe", "resources/unsubscribe"}
        return {*sessions, "tasks/result", "tasks/list"}
    tasks = {"tasks/get", "tasks/result", "tasks/cancel", "tasks/list"} if revision < "2025-11-25" else ()
    return {"server/discover", "subscriptions/listen", "tasks/update", *tasks}


async def question(request, kind, text):
    """Asks by "elicitation", "url", "sampling" or "roots", and gives the answer as text."""
    if kind == "roots":
        return (await request.ask("roots/list"))["roots"][0]["uri"]
    if kind == "sampling":
        message = {"role": "user", "content": {"type": "text", "text": text}}
        return (await request.ask("sampling/createMessage", {"messages": [message], "maxTokens": 9}))[
            "content"
        ]["text"]
    if kind == "url":
        params = {"mode": "url", "url": LOGIN_URL} | ({} if request.modern else {"elicitationId": "login-1"})
    else:
        params = {"requestedSchema": request.arguments.get("schema", FORM)}
    answer = await request.ask("elicitation/create", {"message": text, **params})
    return answer.get("content", {}).get("answer", answer["action"])


@tool(annotations={"readOnlyHint": True})
async def echo(request):
    """Returns `text`."""
    return text_result(request.arguments.get("text", ""))


@tool()
async def reply(request):
    """Returns `result` as it is."""
    return request.arguments["result"]


@tool()
async def fail(request):
    """Fails with the JSON-RPC error `code`, `message` and `data`."""
    raise RpcError(**{"code": -32603, "message": "it broke", **request.arguments})


@tool()
async def progress(request):
    """Reports `steps` steps, `interval` seconds apart, with the message `text`. Returns `text`."""
    steps, text = request.arguments.get("steps", 3), request.arguments.get("text", "done")
    for step in range(1, steps + 1):
        request.progress(step, total=steps, message=text)
        await asyncio.sleep(request.arguments.get("interval", 0))
    return text_result(text)


@tool()
async def log(request):
    """Logs `text` at the levels debug, info, warning and error."""
    for level in ("debug", "info", "warning", "error"):
        request.log(level, request.arguments.get("text", "logged"))
    return text_result("done")


@tool()
async def ask(request):
    """Asks `text` in `rounds` rounds, by `kind` or by each of `kinds` at once. Returns an answer a line."""
    arguments, answers = request.arguments, []
    kinds = arguments.get("kinds") or [arguments.get("kind", "elicitation")]
    for step in range(arguments.get("rounds", 1)):
        request.progress(step + 1, message=arguments.get("text", "?"))
        answers += await asyncio.gather(
            *(question(request, kind, arguments.get("text", "?")) for kind in kinds)
        )
    return text_result("\n".join(answers))


@tool()
async def login(request):
    """Fails with -32042 the first time on each session, as a 2025-11-25 server may."""
    if request.session.state.setdefault("login", request) is request:
        elicitation = {"mode": "url", "message": "Log in", "url": LOGIN_URL, "elicitationId": "login-1"}
        raise RpcError(-32042, "Log in first", {"elicitations": [elicitation]})
    return text_result("logged in")


@tool()
async def hang(request):
    """Reports progress once, then waits until the test sets `server.gates[gate]`."""
    request.progress(0)
    await request.server.gates[request.arguments.get("gate", "")].wait()
    return text_result("released")


@tool()
async def session(request):
    """Returns the id of the session that the call came on."""
    return text_result(request.session.id)


@tool()
async def rich(request):
    """Returns every kind of content that the revision has."""
    embedded = {"type": "resource", "resource": {"uri": "test://note", "text": "A note."}}
    result = {"content": [{"type": "text", "text": "rich"}, IMAGE, embedded]}
    if request.revision >= "2025-03-26":
        result["content"].append(AUDIO)
    if request.revision >= "2025-06-18":
        result["content"].append(LINK)
        result["structuredContent"] = [1, 2, 3] if request.modern else {"numbers": [1, 2, 3]}
    return result


@tool(
    inputSchema={
        "type": "object",
        "properties": {
            "region": {"type": "string", "x-mcp-header": "Region"},
            "limit": {"type": "integer", "x-mcp-header": "Limit"},
            "options": {"type": "object", "properties": {"dry": {"type": "boolean", "x-mcp-header": "Dry"}}},
        },
    }
)
async def routed(request):
    """Returns the Mcp-Param-* headers that it was sent, as JSON with names in lower case."""
    headers = {name.lower(): value for name, value in request.headers.items()}
    return text_result(json.dumps({n: value for n, value in headers.items() if n.startswith("mcp-param-")}))


@tool(execution={"taskSupport": "required"})
async def research(request):
    """Task-only, where there are tasks. If told to: waits for `gate`, fails with `code`, asks by `kind`."""
    arguments = request.arguments
    if "gate" in arguments:
        await request.server.gates[arguments["gate"]].wait()
    if "code" in arguments:
        raise RpcError(arguments["code"], "the research failed")
    return text_result(
        await question(request, arguments["kind"], "?") if "kind" in arguments else "researched"
    )


@registrar(PROMPTS, arguments=[{"name": "name"}])
async def greet(request):
    """Greets `name`."""
    return {
        "messages": [
            {"role": "user", "content": {"type": "text", "text": f"Hello, {request.arguments.get('name')}"}}
        ]
    }


@registrar(PROMPTS)
async def interview(request):
    """Asks by sampling."""
    return {
        "messages": [
            {"role": "user", "content": {"type": "text", "text": await question(request, "sampling", "?")}}
        ]
    }


@registrar(RESOURCES, uri="test://note")
async def note(request):
    return {"contents": [{"uri": request.params["uri"], "text": "A note."}]}


@registrar(RESOURCES, uri="test://guarded")
async def guarded(request):
    """Asks by sampling."""
    return {"contents": [{"uri": "test://guarded", "text": await question(request, "sampling", "?")}]}


def _page(request, key, items):
    start = int(request.params.get("cursor", 0))
    end = start + (request.server.page_size or len(items))
    return {key: items[start:end]} | ({"nextCursor": str(end)} if end < len(items) else {})


async def list_tools(request):
    tools = [
        {"inputSchema": {"type": "object"}, **entry.definition} for entry in request.server.tools.values()
    ]
    if request.revision != "2025-11-25":
        tools = [{key: value for key, value in each.items() if key != "execution"} for each in tools]
    return _page(request, "tools", tools)


async def list_prompts(request):
    return _page(request, "prompts", [entry.definition for entry in request.server.prompts.values()])


async def list_resources(request):
    return _page(request, "resources", [entry.definition for entry in request.server.resources.values()])


async def list_templates(request):
    return _page(request, "resourceTemplates", [{"name": "item", "uriTemplate": "test://items/{id}"}])


async def get_prompt(request):
    if request.params["name"] not in request.server.prompts:
        raise RpcError(-32602, f"Unknown prompt: {request.params['name']}")
    return await request.server.prompts[request.params["name"]].handler(request)


async def read_resource(request):
    uri = request.params["uri"]
    if uri in request.server.resources:
        return await request.server.resources[uri].handler(request)
    if uri.startswith("test://items/"):
        return await note(request)
    raise RpcError(-32602 if request.modern else -32002, "Resource not found", {"uri": uri})


async def complete(request):
    return {"completion": {"values": [request.params["argument"]["value"] + ending for ending in ("a", "b")]}}


HANDLERS = {
    "tools/list": list_tools,
    "prompts/list": list_prompts,
    "resources/list": list_resources,
    "resources/templates/list": list_templates,
    "prompts/get": get_prompt,
    "resources/read": read_resource,
    "completion/complete": complete,
}
