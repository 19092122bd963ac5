"""Server-sent events, and the line splitting that stdio shares with them."""

from gateway.protocol import codec

KEEP_ALIVE = b": keep-alive\n\n"


class TooLarge(Exception):
    """A line or an event passed its limit."""


def frame(message: bytes) -> bytes:
    return b"".join((b"event: message\ndata: ", codec.one_line(message), b"\n\n"))


class Lines:
    """Splits a byte stream at LF, CR or CRLF, in linear time however it is chunked."""

    __slots__ = ("_after_cr", "_limit", "_partial", "_size")

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._partial: list[bytes] = []
        self._size = 0
        self._after_cr = False

    def feed(self, chunk: bytes) -> list[bytes]:
        if not chunk:
            return []
        if self._after_cr:
            chunk = chunk.removeprefix(b"\n")
        self._after_cr = chunk.endswith(b"\r")
        # Searching is far quicker than splitting, and most chunks of a large line hold no break.
        lines = chunk.splitlines() if b"\n" in chunk or b"\r" in chunk or not chunk else [chunk]
        tail = lines.pop() if lines and not chunk.endswith((b"\n", b"\r")) else b""
        if lines and self._partial:
            lines[0] = b"".join((*self._partial, lines[0]))
            self._partial, self._size = [], 0
        if tail:
            self._partial.append(tail)
            self._size += len(tail)
        if self._size > self._limit or (lines and max(map(len, lines)) > self._limit):
            raise TooLarge
        return lines


class Parser:
    """An incremental parser of the event stream format of the HTML standard."""

    __slots__ = ("_at_start", "_data", "_id", "_limit", "_lines", "_size", "_type", "last_id", "retry")

    def __init__(self, limit: int, resumes: "Parser | None" = None) -> None:
        self._limit = limit
        self._lines = Lines(limit + len("data: "))
        self._at_start = True
        self._type = b""
        self._data: list[bytes] = []
        self._size = 0
        self.last_id: bytes = resumes.last_id if resumes else b""
        self._id = self.last_id
        self.retry: float | None = resumes.retry if resumes else None
        """Seconds that the server asked for between reconnections."""

    def feed(self, chunk: bytes) -> list[tuple[bytes, bytes]]:
        """The events that this chunk completes, each as type and data."""
        events = []
        for line in self._lines.feed(chunk):
            if self._at_start:
                line, self._at_start = line.removeprefix(b"\xef\xbb\xbf"), False
            if line:
                self._read_field(line)
                continue
            self.last_id = self._id
            if self._data:
                events.append((self._type or b"message", b"\n".join(self._data)))
            self._type, self._data, self._size = b"", [], 0
        return events

    def _read_field(self, line: bytes) -> None:
        colon = line.find(b":")
        if colon < 0:
            name, value = line, b""
        else:
            name, value = line[:colon], line[colon + 1 + line.startswith(b" ", colon + 1) :]
        if name == b"data":
            self._size += len(value) + bool(self._data)
            if self._size > self._limit:
                raise TooLarge
            self._data.append(value)
        elif name == b"event":
            self._type = value
        elif name == b"id" and b"\0" not in value:
            self._id = value
        elif name == b"retry" and value.isdigit():
            self.retry = float(value) / 1000
