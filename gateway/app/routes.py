"""Builds what each URL leads to."""

from collections.abc import Collection, Mapping

from gateway.app.upstream import Upstream
from gateway.exchange import Handler
from gateway.exchange.route import Route


def build_routes(handlers: Mapping[str, Handler], upstreams: Mapping[str, Upstream]) -> dict[str, Route]:
    """`handlers` are by the name of their route."""
    return {
        name: _route_to(name, handler, [upstreams[name]] if name else upstreams.values())
        for name, handler in handlers.items()
    }


def _route_to(name: str, handler: Handler, upstreams: Collection[Upstream]) -> Route:
    endpoints = [upstream.backend.endpoint for upstream in upstreams if upstream.backend.endpoint]
    headers = {header for endpoint in endpoints for header in endpoint.forwarded_headers}
    if len(upstreams) > 1:  # a token is meant for one server, and the others must not see it
        return Route(name, handler, forwarded_headers=tuple(sorted(headers - {"authorization"})))
    (upstream,) = upstreams
    metadata = endpoints[0].metadata if endpoints else None
    return Route(name, handler, upstream.name, tuple(sorted(headers)), metadata)
