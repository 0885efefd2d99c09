"""An MCP server whose tool returns the image file that the server was started with."""

import sys

from mcp.server import MCPServer
from mcp.server.mcpserver import Image

server = MCPServer("pictures", log_level="CRITICAL")


@server.tool(structured_output=False)
def screenshot():
    return ["The screen:", Image(sys.argv[1])]


server.run()
