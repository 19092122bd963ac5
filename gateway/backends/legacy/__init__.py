"""Servers from before 2026-07-28: a handshake, sessions, and requests of their own."""
