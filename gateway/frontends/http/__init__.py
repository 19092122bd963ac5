"""The public port: Streamable HTTP of both eras, and HTTP+SSE."""
