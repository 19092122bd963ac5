"""Server-sent events, and the line splitting that stdio shares with them."""

from io import BytesIO

from gateway.protocol import codec

KEEP_ALIVE = b": keep-alive\n\n"
_LF, _CR, _COLON = b"\n\r:"  # as numbers, which `in` finds at a third of the cost


class TooLarge(Exception):
    """A line or an event passed its limit."""


def frame(message: bytes) -> bytes:
    return b"".join((b"event: message\ndata: ", codec.one_line(message), b"\n\n"))


class Lines:
    """Splits a byte stream at LF, CR or CRLF, in linear time however it is chunked."""

    __slots__ = ("_after_cr", "_limit", "_partial", "_size")

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._partial: BytesIO | None = None  # grows in place, and gives up its bytes without a copy
        self._size = 0
        self._after_cr = False

    def feed(self, chunk: bytes) -> list[bytes]:
        if _CR in chunk or (self._after_cr and chunk):
            rest = chunk.removeprefix(b"\n") if self._after_cr else chunk
            self._after_cr = chunk.endswith(b"\r")
            chunk = rest.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        may_be_too_large = self._size + len(chunk) > self._limit
        # Searching is far quicker than splitting, and most chunks of a large line hold no break.
        lines = chunk.split(b"\n") if _LF in chunk else [chunk]
        tail = lines.pop()
        if lines and self._partial:
            self._partial.write(lines[0])
            lines[0], self._partial, self._size = self._partial.getvalue(), None, 0
        if tail:
            self._partial = self._partial or BytesIO()
            self._size += self._partial.write(tail)
        if may_be_too_large and max([self._size, *map(len, lines)]) > self._limit:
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
        name, _, value = line.partition(b": ")  # the usual spelling, which takes one copy of a large value
        if _COLON in name:
            name, _, value = line.partition(b":")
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
