"""The read-only paths of the admin port: the status page and the report."""

from collections.abc import Awaitable, Callable

import msgspec
from aiohttp import web

from gateway.admin import page
from gateway.admin.history import KEPT_DAYS
from gateway.admin.report import Report

_ASSETS = {"/status.css": "text/css", "/status.js": "text/javascript", "/icon.svg": "image/svg+xml"}
_HEADERS = {
    "Cache-Control": "no-cache",
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'",
    "X-Content-Type-Options": "nosniff",
}


async def serve(request: web.BaseRequest, report_on: Callable[[int], Awaitable[Report]]) -> web.Response:
    if request.path not in ("/", "/report", *_ASSETS):
        return web.Response(status=404, text="not found\n")
    if request.method not in ("GET", "HEAD"):
        return web.Response(status=405, text="read-only\n", headers={"Allow": "GET, HEAD"})
    if kind := _ASSETS.get(request.path):
        return web.Response(
            body=(page.FOLDER / request.path[1:]).read_bytes(), content_type=kind, headers=_HEADERS
        )
    days = request.query.get("days", "30")
    if days not in map(str, range(KEPT_DAYS + 1)):
        return web.Response(status=400, text=f"'days' must be a whole number from 0 to {KEPT_DAYS}\n")
    report = await report_on(int(days))
    status = 503 if report.problem else 200
    if request.path == "/":
        return web.Response(
            status=status, text=page.render(report), content_type="text/html", headers=_HEADERS
        )
    body = msgspec.json.encode(report)
    return web.Response(status=status, body=body, content_type="application/json", headers=_HEADERS)
