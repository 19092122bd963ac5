"""What the revisions of MCP say, as data and pure functions. No I/O."""
