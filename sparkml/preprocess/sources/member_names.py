"""The names of an archive's members, which may be in any encoding, as ids."""

from __future__ import annotations

import os
import posixpath
import re
import struct
import zipfile
import zlib
from contextlib import suppress

from sparkml.preprocess.items import as_id

_IS_UTF_8 = 0x800  # among a zip member's flags
_UNICODE_PATH = 0x7075  # the extra field in which Info-ZIP and WinZip add the name in UTF-8
_FIELD_HEAD = struct.Struct("<HH")
# Windows's separator, unless it is the second byte of a character, as it may be in Shift-JIS, GBK and Big5.
_BACKSLASH = re.compile(rb"([\x81-\xfe][\x40-\xfe])|\\")


class MemberNames:
    """Decodes the names in one archive.

    Args:
        encoding: That of the names that are not UTF-8, if the user has said.

    Attributes:
        doubtful: The first name that had to be guessed at, as it was read.
    """

    def __init__(self, encoding: str | None) -> None:
        self._encoding = encoding
        self.doubtful: str | None = None

    def of_zip(self, member: zipfile.ZipInfo) -> str:
        """A zip member's name, with `/` for every separator."""
        if member.flag_bits & _IS_UTF_8:
            return member.filename.replace("\\", "/")
        raw = member.orig_filename.encode("cp437")  # macOS and Linux write UTF-8 without saying so
        return self._decoded(_unicode_path(member.extra, raw) or raw, "cp437")

    def of_tar(self, name: str) -> str:
        """The same for a name as tarfile gives it."""
        return name.replace("\\", "/") if name.isascii() else self._decoded(os.fsencode(name), "utf-8")

    def _decoded(self, raw: bytes, guess: str) -> str:
        for encoding in filter(None, ("utf-8", self._encoding)):
            with suppress(UnicodeError):
                return raw.decode(encoding).replace("\\", "/")
        name = _BACKSLASH.sub(lambda found: found[1] or b"/", raw).decode(guess, "surrogateescape")
        self.doubtful = self.doubtful or as_id(name)
        return name


def _unicode_path(extra: bytes, raw: bytes) -> bytes | None:
    while len(extra) >= _FIELD_HEAD.size:
        kind, length = _FIELD_HEAD.unpack_from(extra)
        field, extra = extra[_FIELD_HEAD.size :][:length], extra[_FIELD_HEAD.size + length :]
        if kind == _UNICODE_PATH and field[1:5] == struct.pack("<I", zlib.crc32(raw)):  # else it was renamed since
            return field[5:]
    return None


def tidy(name: str) -> str:
    """A decoded name as an id. It cannot lead out of the archive."""
    return as_id(posixpath.normpath("/" + name).lstrip("/"))
