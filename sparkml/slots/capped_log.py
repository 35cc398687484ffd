"""A trial's output, capped so that a flood keeps its start and its end."""

from sparkml.redaction import without_secrets
from sparkml.storage import Location

_KEPT_BYTES = 512 * 1024  # at each end


class CappedLog:
    """A trial's output, of which only the start and the end are kept. It is stored at `path`."""

    def __init__(self, path: Location) -> None:
        self._path = path
        self._head, self._tail = bytearray(), bytearray()
        self._total = self._saved = 0

    def add(self, data: bytes) -> None:
        """Takes in more output."""
        room = _KEPT_BYTES - len(self._head)
        self._head += data[:room]
        self._tail += data[room:]
        del self._tail[:-_KEPT_BYTES]
        self._total += len(data)

    def content(self) -> bytes:
        """What is kept, with a line that says how much was left out."""
        cut = self._total - len(self._head) - len(self._tail)
        return bytes(
            self._head + (f"\n[... {cut:,} bytes of output left out ...]\n".encode() if cut else b"") + self._tail
        )

    def save(self) -> None:
        """Stores it without any credentials, if it has grown since the last time."""
        if self._saved < self._total:
            self._path.write(without_secrets(self.content().decode("latin-1")).encode("latin-1"))
            self._saved = self._total
