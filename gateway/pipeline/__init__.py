"""Stages between frontends and backends. Each is a Handler that wraps the next, and knows nothing of eras."""
