"""Builds what each URL leads to. Stages that a reload may change freely are put in here."""

from collections.abc import Mapping

from gateway.app.upstream import Upstream
from gateway.config import Settings
from gateway.exchange import Call, Result
from gateway.exchange.route import Route
from gateway.protocol.errors import MethodNotFound


class _ChooseOne:
    async def call(self, call: Call) -> Result:
        raise MethodNotFound("This gateway has several backends; use /mcp/<name>")


def build_routes(settings: Settings, upstreams: Mapping[str, Upstream]) -> dict[str, Route]:
    routes = {name: _route_to(name, upstream) for name, upstream in upstreams.items()}
    if len(upstreams) == 1:
        return {**routes, "": _route_to("", *upstreams.values())}
    return {**routes, "": Route("", _ChooseOne())}


def _route_to(name: str, upstream: Upstream) -> Route:
    endpoint = upstream.backend.endpoint
    if endpoint is None:
        return Route(name, upstream, upstream.name)
    return Route(name, upstream, upstream.name, tuple(sorted(endpoint.forwarded_headers)), endpoint.metadata)
