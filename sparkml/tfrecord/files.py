"""TFRecord files as other tools write them: plain or compressed, of Examples or SequenceExamples."""

from __future__ import annotations

import gzip
import zlib
from collections.abc import Iterator
from typing import Any

from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from sparkml.errors import SparkMLError
from sparkml.storage import Location
from sparkml.tfrecord.example import SequenceExample
from sparkml.tfrecord.framing import OVERHEAD, read_records, starts_record

_GZIP = b"\x1f\x8b"


def looks_like_records(head: bytes) -> bool:
    """Whether a file with these first bytes holds TFRecords, gzipped or not."""
    try:
        return starts_record(head) or starts_record(zlib.decompressobj(zlib.MAX_WBITS | 16).decompress(head, OVERHEAD))
    except zlib.error:
        return False


def read_examples(path: Location) -> Iterator[Any]:
    """Each record as a SequenceExample. An Example has the same bytes as one with a context alone."""
    with path.open() as stored:
        head = stored.read(OVERHEAD)
        stored.seek(0)
        file: Any = gzip.GzipFile(fileobj=stored) if head.startswith(_GZIP) and not starts_record(head) else stored
        offset = 0
        try:
            for record in read_records(file, path):
                example = SequenceExample.FromString(record)
                if len(UnknownFieldSet(example)):
                    raise DecodeError
                yield example
                offset += len(record) + OVERHEAD
        except DecodeError:
            raise SparkMLError(f"The record of {path} at offset {offset} is no Example or SequenceExample.") from None
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise SparkMLError(f"{path} is damaged at offset {offset} of its content: {error}.") from None
