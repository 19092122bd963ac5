"""Wires the parts into a running gateway."""

from gateway.app.gateway import Gateway
from gateway.app.loop import run
from gateway.app.supervisor import Supervisor

__all__ = ["Gateway", "Supervisor", "run"]
