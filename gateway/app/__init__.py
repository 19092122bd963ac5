"""Wires the parts into a running gateway."""

from uvloop import run

from gateway.app.gateway import Gateway
from gateway.app.supervisor import Supervisor

__all__ = ["Gateway", "Supervisor", "run"]
