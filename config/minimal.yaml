# One server on Streamable HTTP or HTTP+SSE, of any revision, at http://127.0.0.1:8080/mcp.
backends:
  docs:
    url: http://127.0.0.1:3001/mcp
