"""An MCP server with state and bad habits. Given a port, it speaks HTTP."""

import asyncio
import os
import sys
import time

from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.shared.exceptions import MCPError

server = MCPServer("counter", log_level="CRITICAL")
total = [0]


@server.tool()
def add(amount: int) -> str:
    """Add to the total."""
    if amount < 0:
        raise ToolError("only upwards")
    total[0] += amount
    return f"{total[0]}{' ' * amount}."


@server.tool()
def secrets() -> str:
    return f"{os.getpid()} {os.environ.get('WANTED')} {os.environ.get('SECRET')}"


@server.tool()
async def hang() -> str:
    await asyncio.sleep(600)
    return ""


@server.tool()
async def freeze() -> str:
    time.sleep(600)
    return ""


@server.tool()
def busy() -> str:
    raise MCPError(-32000, "try later")  # the code that the SDK also has for a closed connection


@server.tool()
def die() -> str:
    os._exit(1)


if sys.argv[1:]:
    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
else:
    server.run()
