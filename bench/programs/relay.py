"""The yardstick: an aiohttp relay that understands nothing. Usage: relay.py PORT BACKEND_URL"""

import sys
from collections.abc import AsyncIterator, Mapping

import aiohttp
import uvloop
from aiohttp import web

PORT, BACKEND = int(sys.argv[1]), sys.argv[2]
CLIENT = web.AppKey("client", aiohttp.ClientSession)


def needed(headers: Mapping[str, str]) -> dict[str, str]:
    """The headers without which a legacy session does not work."""
    names = ("Content-Type", "Accept", "Mcp-Session-Id", "MCP-Protocol-Version")
    return {name: headers[name] for name in names if name in headers}


async def relay(request: web.Request) -> web.Response:
    body = await request.read()
    async with request.app[CLIENT].post(BACKEND, data=body, headers=needed(request.headers)) as reply:
        return web.Response(body=await reply.read(), status=reply.status, headers=needed(reply.headers))


async def client(app: web.Application) -> AsyncIterator[None]:
    async with aiohttp.ClientSession() as app[CLIENT]:
        yield


app = web.Application()
app.cleanup_ctx.append(client)
app.router.add_post("/mcp", relay)
web.run_app(app, host="127.0.0.1", port=PORT, access_log=None, loop=uvloop.new_event_loop())
