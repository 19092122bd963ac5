"""Speaks to clients, of either era and over any transport, and turns what they send into Calls."""
