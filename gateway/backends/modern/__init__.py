"""Servers of 2026-07-28: no handshake, no sessions, and questions as `input_required` results."""
