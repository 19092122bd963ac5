"""The names that tools and prompts have in a merged list."""

import hashlib
import re
from collections.abc import Iterable

MAX_LENGTH = 64
"""What the strictest of the model APIs accept."""
_UNFIT = re.compile(r"[^A-Za-z0-9_-]")


class Namespace:
    """A name belongs to the longest prefix that it starts with, so no backend can shadow another's."""

    def __init__(self, prefixes: Iterable[str]) -> None:
        self.prefixes = frozenset(prefixes)
        self._lengths = sorted({len(prefix) for prefix in self.prefixes}, reverse=True)

    def prefix_of(self, exposed: str) -> str | None:
        for length in self._lengths:
            if exposed[:length] in self.prefixes:
                return exposed[:length]
        return None

    def expose(self, prefix: str, name: str) -> str:
        """Depends on nothing that is listed beside the name, so a new tool never renames an old one."""
        plain = _UNFIT.sub("_", name)
        exposed = prefix + plain
        if self.prefix_of(exposed) != prefix:
            exposed = f"{prefix}_{plain}"
        if plain == name and len(exposed) <= MAX_LENGTH:
            return exposed
        digest = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:8]
        return f"{exposed[: MAX_LENGTH - 9]}_{digest}"
