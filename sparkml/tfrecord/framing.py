"""The TFRecord container: each record is a length, its checksum, the payload and the payload's checksum."""

import struct
from collections.abc import Iterator
from typing import IO

from google_crc32c import value as crc32c

from sparkml.errors import SparkMLError

_HEAD = struct.Struct("<QI")
_LENGTH = struct.Struct("<Q")
_CHECKSUM = struct.Struct("<I")
OVERHEAD = _HEAD.size + _CHECKSUM.size
_LARGEST_RECORD = 2**31  # protobuf's own limit


def _masked(data: bytes) -> int:
    crc = crc32c(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def frame(payload: bytes) -> bytes:
    """A record as a TFRecord file holds it: with its length and two checksums."""
    length = _LENGTH.pack(len(payload))
    return b"".join((length, _CHECKSUM.pack(_masked(length)), payload, _CHECKSUM.pack(_masked(payload))))


def payload_of(record: bytes) -> bytes:
    """The reverse of `frame`. It checks nothing."""
    return record[_HEAD.size : -_CHECKSUM.size]


def starts_record(head: bytes) -> bool:
    """Whether these bytes begin with a record's length and the right checksum for it."""
    return len(head) >= _HEAD.size and _HEAD.unpack_from(head)[1] == _masked(head[: _LENGTH.size])


def read_records(file: IO[bytes], name: object) -> Iterator[bytes]:
    """Yields each payload, checked. An error gives `name` and the offset of the bad record."""
    offset = 0

    def damaged(fault: str) -> SparkMLError:
        return SparkMLError(f"{name} is damaged at offset {offset}: {fault}. Copy or write the file again.")

    while head := file.read(_HEAD.size):
        if not starts_record(head):
            if offset == 0:
                raise SparkMLError(f"{name} is not a TFRecord file, or is damaged at offset 0: it starts {head!r}.")
            raise damaged("the file is cut short" if len(head) < _HEAD.size else "a length fails its checksum")
        length = _HEAD.unpack(head)[0]
        if length > _LARGEST_RECORD:
            raise damaged(f"a record claims {length:,} bytes, and the limit is 2 GiB")
        payload, checksum = file.read(length), file.read(_CHECKSUM.size)
        if len(checksum) < _CHECKSUM.size:
            raise damaged("the file is cut short")
        if _CHECKSUM.unpack(checksum)[0] != _masked(payload):
            raise damaged("a record fails its checksum")
        yield payload
        offset += length + OVERHEAD
