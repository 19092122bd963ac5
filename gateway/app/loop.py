"""Runs a process's event loop, with the collector set for a server."""

import gc
from collections.abc import Coroutine
from typing import Any, TypeVar

import uvloop

T = TypeVar("T")

_NEW_OBJECTS_PER_COLLECTION = 10_000
"""Python's default is less than a few calls hold, so it would search them for cycles all the time."""


def run(main: Coroutine[Any, Any, T]) -> T:
    gc.freeze()  # what has been imported stays for good, and need never be searched
    gc.set_threshold(_NEW_OBJECTS_PER_COLLECTION)
    gc.enable()
    return uvloop.run(main)
