"""The admin port's paths, and the probes that the public port has too."""

from collections.abc import Callable

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from gateway.telemetry import metrics

PROBES = ("/healthz", "/readyz")


class Admin:
    def __init__(self, is_ready: Callable[[], bool]) -> None:
        self._is_ready = is_ready

    def probe(self, path: str) -> web.Response:
        """About this gateway alone: a sick backend must not take a fleet out of its load balancer."""
        if path == "/readyz" and not self._is_ready():
            return web.Response(status=503, text="not ready\n")
        return web.Response(text="ok\n")

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        if request.path in PROBES:
            return self.probe(request.path)
        if request.path == "/metrics":
            return web.Response(
                body=generate_latest(metrics.REGISTRY), headers={"Content-Type": CONTENT_TYPE_LATEST}
            )
        return web.Response(status=404, text="not found\n")
