"""Clients of the revisions with a handshake: a session each, and questions as requests from the server."""
