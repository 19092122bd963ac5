"""A scripted MCP server of any one revision. `listeners.py` puts it on a transport."""

import asyncio
import itertools
import uuid
from collections import defaultdict
from dataclasses import dataclass, field

from . import catalog, schema
from .wire import LEGACY, META, MODERN, TASKS, Background, RpcError, eventually, present, rpc

LEVELS = ("debug", "info", "notice", "warning", "error", "critical", "alert", "emergency")
CACHEABLE = {"server/discover", "resources/read", *catalog.LISTS}
FILTERS = {
    f"notifications/{kind}/list_changed": f"{kind}ListChanged" for kind in ("tools", "prompts", "resources")
}
TIMESTAMP = "2026-01-01T00:00:00Z"


@dataclass
class Ledger:
    """What the server saw, in order."""

    received: list = field(default_factory=list)  # a Request for each request and notification
    handshakes: list = field(default_factory=list)  # the params of each `initialize` that was accepted
    runs: list = field(default_factory=list)  # the name of each tool that started
    cancelled: list = field(default_factory=list)  # each Request whose work was stopped before its end
    answers: list = field(default_factory=list)  # each response to a request of the server's
    http: list = field(default_factory=list)  # (HTTP method, headers) of each HTTP request

    def requests(self, method):
        return [request for request in self.received if request.method == method]


class Session:
    """A legacy session, or a stdio process of either era."""

    def __init__(self, stream=None):
        self.id = uuid.uuid4().hex
        self.stream = stream  # a queue for what belongs to no POST, while somebody reads it
        self.pid = self.env = None  # of a stdio process
        self.handshake = None
        self.revision = None
        self.level = "debug"
        self.subscribed = set()
        self.running = {}
        self.state = {}  # for tools to keep things in

    def push(self, message):
        """Like the official SDKs, drops the message if no stream is open."""
        if self.stream:
            self.stream.put_nowait(message)


class Request:
    """One request, as its handler sees it: the same in both eras."""

    def __init__(self, server, session, message, headers, send):
        self.server, self.session, self.message, self.headers = server, session, message, headers
        self.send = send  # a message, or raw bytes, on this request's channel
        self.id, self.method, self.params = message.get("id"), message["method"], message.get("params") or {}
        self.arguments = self.params.get("arguments") or {}
        self.meta = self.params.get("_meta") or {}
        self.modern = server.revision == MODERN
        self.revision = session.revision or server.revision
        self.work = None
        self.task_id = None
        self.questions = {}  # key: (ask, future), for those that wait for a retry or a poll
        self.asked = asyncio.Event()

    @property
    def capabilities(self):
        return self.meta.get(
            META + "clientCapabilities", (self.session.handshake or {}).get("capabilities", {})
        )

    def notify(self, method, **params):
        self.send(rpc(method=method, params=params))

    def progress(self, progress, **fields):
        if "progressToken" in self.meta:
            self.notify(
                "notifications/progress",
                progressToken=self.meta["progressToken"],
                progress=progress,
                **fields,
            )

    def log(self, level, data):
        threshold = self.meta.get(META + "logLevel") if self.modern else self.session.level
        if threshold and LEVELS.index(level) >= LEVELS.index(threshold):
            self.notify("notifications/message", level=level, data=data)

    async def ask(self, method, params=None):
        """Asks the client, in the way of this revision. Raises RpcError if it refuses."""
        capability = method.partition("/")[0]
        if self.modern and capability not in self.capabilities:
            raise RpcError(-32021, f"needs {capability}", {"requiredCapabilities": {capability: {}}}, 400)
        if not self.modern and not self.task_id:
            return await self.server.ask(
                self.session.push if self.server.asks_on == "get" else self.send, method, params
            )
        answer = asyncio.get_running_loop().create_future()
        self.questions[f"q{next(self.server.ids)}"] = present(method=method, params=params), answer
        self.asked.set()
        return await answer

    def input_requests(self):
        return {key: ask for key, (ask, _) in self.questions.items()}

    def take_answers(self, answers):
        for key in answers.keys() & self.questions.keys():
            self.server.ledger.answers.append({"id": key, "result": answers[key]})
            self.questions.pop(key)[1].set_result(answers[key])
        if not self.questions:
            self.asked.clear()

    async def pause(self):
        """Waits until the work is done or has questions."""
        asked = asyncio.create_task(self.asked.wait())
        try:
            await asyncio.wait([self.work, asked], return_when=asyncio.FIRST_COMPLETED)
        finally:
            asked.cancel()

    def begin(self, coroutine):
        def ended(work):
            if work.cancelled():
                self.server.ledger.cancelled.append(self)

        async def outcome():
            try:
                return await coroutine
            except RpcError as error:
                return error

        self.work = self.server.background.spawn(outcome())
        self.work.add_done_callback(ended)


class Server:
    """To script it, change `tools` (see `tool`), `prompts`, `resources`, `capabilities` or `handlers`.

    `handlers` maps a method to `async (Request) -> result`, which may raise RpcError; wrap the one that is
    there to delay, count or spoil it. `lists` are served in pages of `page_size`. A modern server puts
    `cache_hints` on what can be cached. `asks_on="get"` sends questions outside the call's own stream.
    """

    def __init__(
        self, revision, *, name="scripted", asks_on="post", page_size=None, cache_hints=None, validate=True
    ):
        self.revision, self.name = revision, name  # `revision` may be changed between `stop` and `start`
        self.asks_on, self.page_size, self.validate = asks_on, page_size, validate
        self.cache_hints = cache_hints or {"ttlMs": 0, "cacheScope": "private"}
        self.sessions = {}
        self.listeners = []  # each open `subscriptions/listen`
        self.background = Background()
        self.ids = itertools.count()
        self._paused, self._tasks, self._asked = {}, {}, {}
        self.reset()

    def reset(self):
        """Undoes a test's scripting and clears the ledger. Sessions live on."""
        self.instructions = f"Instructions of {self.name}."
        self.capabilities = None  # None: all that the revision has
        self.tools = dict(catalog.TOOLS)
        self.prompts = dict(catalog.PROMPTS)
        self.resources = dict(catalog.RESOURCES)
        self.ledger = Ledger()
        self.gates = defaultdict(asyncio.Event)  # setting one ends the `hang` calls that name it
        self.intercept = None  # see `WebServer`
        self.handlers = {
            **catalog.HANDLERS,
            "initialize": self._initialize,
            "server/discover": self._discover,
            "ping": self._ping,
            "logging/setLevel": self._set_level,
            "resources/subscribe": self._subscribe,
            "resources/unsubscribe": self._subscribe,
            "subscriptions/listen": self._listen,
            "tools/call": self._call_tool,
            "tasks/get": self._get_task,
            "tasks/result": self._task_result,
            "tasks/update": self._update_task,
            "tasks/cancel": self._cancel_task,
            "tasks/list": self._list_tasks,
        }

    def tool(self, handler=None, /, **definition):
        """Adds a tool: `@server.tool` or `@server.tool(inputSchema=...)` on `async (Request) -> result`."""
        register = catalog.registrar(self.tools, **definition)
        return register(handler) if handler else register

    def announce(self, method, **params):
        """Sends a change notification to every session or listener that wants it."""
        for session in self.sessions.values():
            if session.handshake and ("uri" not in params or params["uri"] in session.subscribed):
                session.push(rpc(method=method, params=params or None))
        for listener in self.listeners:
            wanted = listener.params["notifications"]
            if wanted.get(FILTERS.get(method)) or params.get("uri") in wanted.get(
                "resourceSubscriptions", ()
            ):
                listener.notify(method, **params, _meta={META + "subscriptionId": listener.id})

    async def ask(self, send, method, params=None):
        """Makes a server-initiated request, as in `await server.ask(session.push, "ping")`."""
        request = rpc(id=next(self.ids), method=method, params=params)
        response = asyncio.get_running_loop().create_future()
        self._asked[request["id"]] = request, response
        send(request)
        try:
            message = await response
        except asyncio.CancelledError:
            send(rpc(method="notifications/cancelled", params={"requestId": request["id"]}))
            raise
        if "error" in message:
            raise RpcError(**message["error"])
        return message["result"]

    async def wait_running(self, tool, count=1):
        await eventually(lambda: self.ledger.runs.count(tool) >= count, f"{count} x {tool} runs")

    def open_session(self, stream=None):
        session = Session(stream)
        self.sessions[session.id] = session
        return session

    def end_session(self, session):
        """Forgets a session, stops its work and closes its stream, which ends a stdio process."""
        self.sessions.pop(session.id, None)
        for task in list(session.running.values()):
            task.cancel()
        session.push(None)

    async def stop(self):
        for session in list(self.sessions.values()):
            self.end_session(session)
        self._paused.clear()
        self._tasks.clear()
        await self.background.close()

    def receive(self, session, message, send, headers=None):
        """Takes one message. For a request, returns the task that will `send` its response."""
        asked, response = (
            (None, None) if "method" in message else self._asked.pop(message.get("id"), (None, None))
        )
        if self.validate:
            schema.check(f"server {self.name}", self._revision_of(session, message), message, asked)
        if "method" not in message:
            self.ledger.answers.append(message)
            if response and not response.done():
                response.set_result(message)
            return None
        request = Request(self, session, message, headers or {}, send)
        self.ledger.received.append(request)
        if request.method == "notifications/cancelled" and (
            task := session.running.get(request.params["requestId"])
        ):
            task.cancel()
        if "id" not in message:
            return None
        task = session.running[request.id] = self.background.spawn(self._respond(request))
        task.add_done_callback(lambda _: session.running.pop(request.id, None))
        return task

    def _revision_of(self, session, message):
        """Probes and handshakes come before agreement, so they are judged by the revision they claim."""
        if message.get("method") == "initialize":
            claimed = message.get("params", {}).get("protocolVersion")
            return claimed if claimed in LEGACY else LEGACY[-1]
        if not session.handshake and META + "protocolVersion" in (message.get("params") or {}).get(
            "_meta", {}
        ):
            return MODERN
        return session.revision or self.revision

    async def _respond(self, request):
        try:
            result = await self._serve(request)
        except RpcError as error:
            request.send(rpc(id=request.id, error=error.as_json()))
            return
        if request.modern:
            hints = self.cache_hints if request.method in CACHEABLE and "resultType" not in result else {}
            meta = {META + "serverInfo": {"name": self.name, "version": "1.0"}, **result.get("_meta", {})}
            result = {"resultType": "complete", **hints, **result, "_meta": meta}
        request.send(rpc(id=request.id, result=result))

    async def _serve(self, request):
        if request.method not in self.handlers or request.method in catalog.absent_methods(self.revision):
            raise RpcError(-32601, f"Method not found: {request.method}")
        if request.modern and request.meta.get(META + "protocolVersion") != MODERN:
            raise RpcError(-32602, "_meta lacks the protocol version")
        if request.modern and "requestState" in request.params:
            retry, request = request, self._paused.pop(request.params["requestState"], None)
            if request is None:
                raise RpcError(-32602, "unknown requestState")
            request.send, request.meta = retry.send, retry.meta
            request.take_answers(retry.params.get("inputResponses", {}))
        else:
            request.begin(self.handlers[request.method](request))
        try:
            await request.pause()
        except asyncio.CancelledError:
            request.work.cancel()
            raise
        if not request.work.done():
            state = uuid.uuid4().hex
            self._paused[state] = request
            return {
                "resultType": "input_required",
                "inputRequests": request.input_requests(),
                "requestState": state,
            }
        if isinstance(outcome := request.work.result(), RpcError):
            raise outcome
        return outcome

    def _description(self, revision):
        capabilities = catalog.capabilities(revision) if self.capabilities is None else self.capabilities
        return {"capabilities": capabilities, **present(instructions=self.instructions)}

    async def _initialize(self, request):
        asked = request.params["protocolVersion"]
        revision = asked if asked in LEGACY and asked < self.revision else self.revision
        request.session.handshake, request.session.revision = request.params, revision
        self.ledger.handshakes.append(request.params)
        info = {"name": self.name, "version": "1.0"}
        return {"protocolVersion": revision, "serverInfo": info, **self._description(revision)}

    async def _discover(self, request):
        return {"supportedVersions": [MODERN], **self._description(MODERN)}

    async def _ping(self, request):
        return {}

    async def _set_level(self, request):
        request.session.level = request.params["level"]
        return {}

    async def _subscribe(self, request):
        subscribed = request.session.subscribed
        (subscribed.add if request.method == "resources/subscribe" else subscribed.discard)(
            request.params["uri"]
        )
        return {}

    async def _listen(self, request):
        meta = {META + "subscriptionId": request.id}
        request.notify(
            "notifications/subscriptions/acknowledged",
            notifications=request.params["notifications"],
            _meta=meta,
        )
        self.listeners.append(request)
        try:
            await asyncio.Future()
        finally:
            self.listeners.remove(request)

    async def _call_tool(self, request):
        name = request.params.get("name")
        if name not in self.tools:
            raise RpcError(-32602, f"Unknown tool: {name}")
        tool = self.tools[name]
        support = (
            tool.definition.get("execution", {}).get("taskSupport")
            if request.revision >= "2025-11-25"
            else None
        )
        as_task = support and (
            TASKS in request.capabilities.get("extensions", {})
            if request.modern
            else "task" in request.params
        )
        if support == "required" and not as_task:
            if request.modern:
                raise RpcError(
                    -32021, f"{name} needs tasks", {"requiredCapabilities": {"extensions": {TASKS: {}}}}
                )
            raise RpcError(-32601, f"{name} must be called as a task")
        self.ledger.runs.append(name)
        if not as_task:
            return await tool.handler(request)
        task = Request(self, request.session, request.message, request.headers, request.session.push)
        task.task_id = f"task-{next(self.ids)}"
        task.begin(tool.handler(task))
        self._tasks[task.task_id] = task
        return {"resultType": "task", **self._status(task)} if task.modern else {"task": self._status(task)}

    def _task(self, request):
        task = self._tasks.get(request.params["taskId"])
        if task is None or not (request.modern or task.session is request.session):
            raise RpcError(-32602, "Task not found")
        return task

    def _status(self, task):
        if task.work.cancelled():
            status, details = "cancelled", {}
        elif not task.work.done():
            status, details = (
                ("input_required", {"inputRequests": task.input_requests()})
                if task.questions
                else ("working", {})
            )
        elif isinstance(outcome := task.work.result(), RpcError):
            status, details = "failed", {"error": outcome.as_json()}
        elif outcome.get("isError") and not task.modern:
            status, details = "failed", {}
        else:
            status, details = "completed", {"result": {"resultType": "complete", **outcome}}
        common = {
            "taskId": task.task_id,
            "status": status,
            "createdAt": TIMESTAMP,
            "lastUpdatedAt": TIMESTAMP,
        }
        return common | (
            {"ttlMs": None, "pollIntervalMs": 20, **details}
            if task.modern
            else {"ttl": None, "pollInterval": 20}
        )

    async def _get_task(self, request):
        return self._status(self._task(request))

    async def _list_tasks(self, request):
        return {
            "tasks": [self._status(task) for task in self._tasks.values() if task.session is request.session]
        }

    async def _update_task(self, request):
        self._task(request).take_answers(request.params["inputResponses"])
        return {}

    async def _cancel_task(self, request):
        task = self._task(request)
        task.work.cancel()
        await asyncio.wait([task.work])
        return {} if request.modern else self._status(task)

    async def _task_result(self, request):
        """In 2025-11-25 a task's questions travel with `tasks/result`."""
        task = self._task(request)
        related = {"_meta": {META + "related-task": {"taskId": task.task_id}}}
        while not task.work.done():
            await task.pause()
            for key, ask in task.input_requests().items():
                answer = await request.ask(ask["method"], {**ask.get("params", {}), **related})
                task.questions.pop(key)[1].set_result(answer)
            task.take_answers({})
        if task.work.cancelled():
            raise RpcError(-32603, "Task was cancelled")
        if isinstance(outcome := task.work.result(), RpcError):
            raise outcome
        return {**outcome, **related}
