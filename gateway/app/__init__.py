"""Wires the parts into a running gateway."""

import gc
from collections.abc import Coroutine
from typing import Any, TypeVar

import uvloop

from gateway.app.gateway import Gateway
from gateway.app.supervisor import Supervisor

__all__ = ["Gateway", "Supervisor", "run"]

T = TypeVar("T")

_NEW_OBJECTS_PER_COLLECTION = 10_000
"""Python's default is less than a few calls hold, so it would search them for cycles all the time."""


def run(main: Coroutine[Any, Any, T]) -> T:
    gc.freeze()  # what has been imported stays for good, and need never be searched
    gc.set_threshold(_NEW_OBJECTS_PER_COLLECTION)
    return uvloop.run(main)
