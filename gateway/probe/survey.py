"""Offers a server each revision in turn, and notes how it behaves."""

import contextlib
import time

from gateway.backends.legacy.handshake import suggests_other_transport
from gateway.backends.paging import whole_list
from gateway.backends.server import Server
from gateway.config import BackendSettings, Limits
from gateway.exchange import Call, Result
from gateway.probe import conclusions, visits
from gateway.probe.authorization import describe_auth
from gateway.probe.findings import Findings, Listing, Offer
from gateway.probe.visits import PROBE, Visit, WatchedEndpoint, reason
from gateway.protocol import codec, headers, names, revisions
from gateway.protocol.codec import Fields
from gateway.protocol.errors import (
    CredentialsRefused,
    Interrupted,
    LimitReached,
    RpcError,
    TimedOut,
    Unreachable,
)

_NO_SUCH_REVISION = "1999-01-01"


async def probe(settings: BackendSettings) -> Findings:
    survey = _Survey(Server("probed", settings, Limits(), lambda _: None))
    found, endpoint = survey.found, survey.endpoint
    try:
        await survey.run()
    except RpcError as error:
        found.problem = f"The server {reason(survey.server, error)}."
    finally:
        if endpoint:
            await endpoint.close()
    if endpoint:
        found.auth = await describe_auth(endpoint)
    conclusions.draw(found, settings, endpoint)
    return found


class _Survey:
    """Visits come one after another, since a stdio server may hold a lock or a port."""

    def __init__(self, server: Server) -> None:
        self.server = server
        self.endpoint = WatchedEndpoint(server) if server.settings.url else None
        self.found = Findings()
        self._uses_sse = False
        self._last_words = ""

    async def run(self) -> None:
        """Raises an error that says nothing of revisions, such as a 401."""
        found, settings = self.found, self.server.settings
        began, silent = time.monotonic(), False
        for offer in revisions.LEGACY:
            if silent:
                found.revisions.append(Offer(offer, False, "not tried: `initialize` goes unanswered"))
            else:
                error = await self._offer_legacy(offer)
                silent = isinstance(error, TimedOut) and not found.era
        # Legacy servers may ignore `server/discover`. By now it is known how long this one takes to answer.
        settings.probe_timeout = min(
            settings.probe_timeout + time.monotonic() - began, settings.startup_timeout
        )
        if found.era:
            await self._offer_nonsense()
        await self._offer_modern()
        if not found.era:
            found.problem = conclusions.why_not_mcp(found, self.endpoint, self._last_words)

    async def _offer_legacy(self, offer: str) -> RpcError | None:
        found = self.found
        async with contextlib.AsyncExitStack() as stack:
            visit = await stack.enter_async_context(self._legacy(offer, self._uses_sse))
            if not found.era and not visit.greeting and suggests_other_transport(visit.error):
                other = await stack.enter_async_context(self._legacy(offer, not self._uses_sse))
                if other.greeting or type(other.error) is RpcError:
                    visit, self._uses_sse = other, not self._uses_sse
            self._judge(visit)
            chosen = codec.text(visit.greeting.get("protocolVersion"))
            if visit.error:
                verdict = (
                    f"agreed to {chosen}, then {reason(self.server, visit.error)}"
                    if chosen
                    else reason(self.server, visit.error)
                )
            else:
                verdict = "" if chosen == offer else f"countered with {chosen}"
            found.revisions.append(Offer(offer, not verdict, verdict))
            is_first = not verdict and not found.era
            if is_first:
                found.era = "legacy"
                await self._describe(visit, visit.greeting.get("serverInfo"))
                await self._describe_session(visit)
        if is_first and found.sessions == "header":
            await self._check_ending(visit)
        return visit.error

    def _legacy(self, offer: str, uses_sse: bool) -> contextlib.AbstractAsyncContextManager[Visit]:
        return visits.legacy(self.server, self.endpoint, offer, uses_sse)

    def _judge(self, visit: Visit) -> None:
        if process := visit.process:
            self._last_words = process.stderr_tail.decode(errors="replace").strip()
            if process.noisy_lines:
                self.found.quirks["stdout_noise"] = "It writes lines to stdout that are not JSON-RPC."
        if isinstance(visit.error, Unreachable | CredentialsRefused | LimitReached):
            raise visit.error

    async def _offer_nonsense(self) -> None:
        async with self._legacy(_NO_SUCH_REVISION, self._uses_sse) as visit:
            if codec.text(visit.greeting.get("protocolVersion")) == _NO_SUCH_REVISION:
                self.found.quirks["echoes_any_version"] = (
                    f"It agrees even to {_NO_SUCH_REVISION}, so its agreement proves little."
                )
            elif visit.error and not visit.greeting:
                self.found.quirks["refuses_unknown_version"] = (
                    "It refuses a revision that it does not know, instead of countering with its own."
                )

    async def _offer_modern(self) -> None:
        found = self.found
        async with visits.modern(self.server, self.endpoint) as visit:
            if not found.era:
                self._judge(visit)
            supported = codec.load(visit.greeting.get("supportedVersions", codec.NULL))
            verdict = reason(self.server, visit.error) if visit.error else "answered without listing it"
            offers = [
                Offer(name, True)
                if isinstance(supported, list) and name in supported
                else Offer(name, False, verdict)
                for name in revisions.MODERN
            ]
            found.revisions[:0] = offers
            if any(offer.agreed for offer in offers):
                found.era, found.sessions = ("both", found.sessions) if found.era else ("modern", "none")
                self._uses_sse = False
                meta = codec.fields(visit.greeting.get("_meta")) or {}
                await self._describe(visit, meta.get(names.SERVER_INFO))
            elif found.era and isinstance(visit.error, TimedOut | Interrupted):
                found.quirks["discover_upsets_it"] = f"Sent `{names.DISCOVER}`, it {verdict}."
        discover = self.endpoint and self.endpoint.last("POST", names.DISCOVER)
        if discover and headers.SESSION in discover.headers:
            found.quirks["discover_opens_session"] = (
                f"It opens a session for a `{names.DISCOVER}` that it refuses."
            )

    async def _describe(self, visit: Visit, server_info: codec.Raw | None) -> None:
        """A server of both eras is described last as modern, which is how the gateway would use it."""
        found = self.found
        found.transport = "stdio" if visit.process else "sse" if self._uses_sse else "http"
        found.server = codec.from_fields(codec.fields(server_info) or {}) or found.server
        found.capabilities = codec.from_fields(codec.fields(visit.greeting.get("capabilities")) or {})
        found.lists = []
        for method in names.LISTS:
            if found.capabilities.get(method.partition("/")[0]) is not None:
                try:
                    found.lists.append(await self._list(visit, method))
                except RpcError as error:
                    found.quirks[f"fails:{method}"] = (
                        f"It offers `{method}`, but {reason(self.server, error)}."
                    )

    async def _list(self, visit: Visit, method: str) -> Listing:
        async def page(params: Fields) -> Result:
            return Result(await visit.request(method, params))

        whole = codec.from_fields((await whole_list(self.server, Call(method, {}, PROBE), page)).fields)
        if self.found.era != "legacy" and (absent := {"resultType", "ttlMs", "cacheScope"} - whole.keys()):
            self.found.quirks["incomplete_results"] = f"Its lists lack {', '.join(sorted(absent))}."
        return Listing(
            method, len(whole[names.LISTS[method][0]]), whole.get("ttlMs"), whole.get("cacheScope")
        )

    async def _describe_session(self, visit: Visit) -> None:
        found, transport = self.found, visit.connection.transport
        if found.transport != "http":
            found.sessions = "process" if visit.process else "stream"
            return
        found.sessions = "none" if transport.tells_calls_apart else "header"
        if not await transport.listen():
            found.quirks["no_get_stream"] = (
                "It has no GET stream, so it cannot announce changes to legacy clients."
            )
        acknowledged = self.endpoint and self.endpoint.last("POST", names.INITIALIZED)
        if acknowledged and acknowledged.status != 202:
            found.quirks["odd_acknowledgement"] = (
                f"It takes a notification with HTTP {acknowledged.status}, not 202."
            )

    async def _check_ending(self, visit: Visit) -> None:
        """Uses a session once more after its DELETE."""
        assert self.endpoint
        deleted = self.endpoint.last("DELETE")
        if not deleted or deleted.status >= 300:
            self.found.quirks["keeps_sessions"] = (
                "It does not let a client end a session, so those of this probe stay until it expires them."
            )
            return
        visit.connection.usable = True
        with contextlib.suppress(RpcError):
            await visit.request("ping", {}, "probe_timeout")
        if (refusal := self.endpoint.last("POST", "ping")) and refusal.status != 404:
            self.found.quirks["odd_session_refusal"] = (
                f"It answers on an ended session with HTTP {refusal.status}, not 404."
            )
