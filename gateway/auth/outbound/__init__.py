"""The gateway's own OAuth credentials towards a backend."""
