"""Wires the parts into a running gateway."""

from uvloop import run

from gateway.app.gateway import Gateway

__all__ = ["Gateway", "run"]
