"""Clients of 2026-07-28: every request says who sends it, and questions end a round."""
