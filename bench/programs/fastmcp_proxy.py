"""FastMCP's proxy before a legacy server. Usage: fastmcp_proxy.py PORT BACKEND_URL shared|per-call"""

import asyncio
import sys

from fastmcp import Client
from fastmcp.server import create_proxy


async def main(port: str, backend: str, sessions: str) -> None:
    options = {"host": "127.0.0.1", "port": int(port), "show_banner": False, "log_level": "warning"}
    if sessions == "per-call":  # its default
        await create_proxy(backend, mode="legacy").run_async("http", **options)
    else:
        async with Client(backend, mode="legacy") as connected:
            await create_proxy(connected).run_async("http", **options)


asyncio.run(main(*sys.argv[1:]))
