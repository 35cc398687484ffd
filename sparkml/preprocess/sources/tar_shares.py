"""Finds where a task's share of a plain tar file begins and ends. A tar has no index, so that takes a guess.

From any offset, the next block that looks like a file's header is taken for one, and a share begins after that file.
The guess is wrong where a member is itself a tar. But the first share begins at a true header, and each task checks
that its members end exactly where the next share begins. So if no task goes astray, every guess was right.
"""

from __future__ import annotations

import tarfile
from contextlib import suppress
from typing import IO

from sparkml.preprocess.tree import Share

_BLOCK = tarfile.BLOCKSIZE
_MAGIC = slice(257, 262)
_BLOCKS_AT_ONCE = 512


class Astray(Exception):
    """A share's members do not end where the next share begins. The archive has to be read as a whole."""


def is_header(block: bytes) -> bool:
    """Whether these bytes start like the header of a member."""
    return block[_MAGIC] == b"ustar"


def bounds(file: IO[bytes], share: Share) -> tuple[int | None, int | None]:
    """The offsets at which a share begins and ends. None stands for the end of the archive."""
    blocks = share.among(share.size // _BLOCK)
    start = _after_next_file(file, blocks.start * _BLOCK) if share.number else 0
    return start, _after_next_file(file, blocks.stop * _BLOCK) if share.number + 1 < share.of else None


def _after_next_file(file: IO[bytes], offset: int) -> int | None:
    """A long name stands in a header of its own before its file's, so only a file's end is sure to be a beginning."""
    file.seek(offset)
    while data := file.read(_BLOCK * _BLOCKS_AT_ONCE):
        for start in range(0, len(data), _BLOCK):
            block = data[start : start + _BLOCK]
            if is_header(block):
                with suppress(tarfile.HeaderError):
                    member = tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape")
                    if member.isfile():
                        return offset + start + _BLOCK + -(-member.size // _BLOCK) * _BLOCK
        offset += len(data)
    return None
