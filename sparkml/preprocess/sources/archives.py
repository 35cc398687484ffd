"""Reads the members of zip and tar files into spools. Nothing is unpacked, so no member's name can reach a path."""

from __future__ import annotations

import gzip
import lzma
import posixpath
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import IO, Any, NamedTuple

import pyarrow as pa

from sparkml.errors import SparkMLError
from sparkml.preprocess.expansion import check_expansion
from sparkml.preprocess.formats import HEAD_BYTES, image_format
from sparkml.preprocess.items import LARGEST_FILE, TOO_LARGE, Spool, as_id
from sparkml.storage import Location

ENDINGS = (".zip", ".tar", ".tgz", ".tar.gz", ".tbz2", ".tar.bz2", ".txz", ".tar.xz")
NOTE_ENDINGS = (".cls", ".json", ".txt")  # what WebDataset keeps beside an image
UNOPENED = "an archive that was not opened: unpack it first"
_LARGEST_NOTE = 64 * 1024


class _Member(NamedTuple):
    name: str
    size: int
    open: Callable[[], Any]
    link: str | None = None  # the member whose content it shares


def name_unopened(ignored: pa.Table) -> pa.Table:
    """Says so in the reason of each ignored archive, which may hold images that the user meant to be read."""
    names = zip(ignored["id"].to_pylist(), ignored["reason"].to_pylist(), strict=True)
    reasons = [UNOPENED if why == "not an image" and name.lower().endswith(ENDINGS) else why for name, why in names]
    return ignored.set_column(1, "reason", pa.array(reasons, pa.string()))


def spool_archive(path: Location, size: int, temporary: Location) -> pa.Table:
    """An item for every member, image or not, with a `note` column that has the text of small label files."""
    notes: list[str | None] = []
    links: dict[int, str] = {}
    with path.open() as file, Spool(temporary) as spool:
        is_zip = file.read(2) == b"PK" and not path.name.lower().endswith(".tar")
        file.seek(0)
        try:
            for member in _zip_members(file, path, size) if is_zip else _tar_members(file, path, size):
                if member.link:
                    links[len(notes)] = _tidy(member.link)
                notes.append(_take(member, spool))
        except (zipfile.BadZipFile, tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile) as error:
            cause = str(error).splitlines()[0].rstrip(":")
            raise SparkMLError(
                f"{path} is damaged, cut short, or no archive ({cause}). Copy or download it again."
            ) from None
        except NotImplementedError as error:
            raise SparkMLError(f"{path} cannot be read ({error}). Unpack it yourself.") from None
    items = spool.items().append_column("note", pa.array(notes, pa.string()))
    if not links:
        return items
    places = {name: at for at, name in enumerate(items["id"].to_pylist())}
    content = [places.get(links[at], at) if at in links else at for at in range(len(items))]
    return items.take(content).set_column(0, "id", items["id"])


def _tidy(name: str) -> str:
    return as_id(posixpath.normpath("/" + name.replace("\\", "/")).lstrip("/"))


def _take(member: _Member, spool: Spool) -> str | None:
    name = _tidy(member.name)
    if member.link:
        spool.reject(name, "it is a link to a file that is not in the archive")
        return None
    try:
        with member.open() as content:
            data = content.read(HEAD_BYTES)
            is_note = name.lower().endswith(NOTE_ENDINGS) and member.size <= _LARGEST_NOTE
            if image_format(data) and member.size > LARGEST_FILE:
                spool.reject(name, TOO_LARGE)
                return None
            if is_note or image_format(data):
                data += content.read(member.size)
    except (zipfile.BadZipFile, zlib.error) as error:
        if isinstance(member.open, partial):  # only in a zip does one member's damage spare the others
            spool.reject(name, f"it is damaged in the archive: {error}")
            return None
        raise
    spool.add(name, data)
    return data.decode("utf-8-sig", "replace") if is_note and not image_format(data) else None


def _zip_members(file: IO[bytes], path: Location, size: int) -> Iterator[_Member]:
    archive = zipfile.ZipFile(file)
    members = [member for member in archive.infolist() if not member.filename.endswith(("/", "\\"))]
    check_expansion(path, size, sum(member.file_size for member in members))
    if any(member.flag_bits & 0x1 for member in members):
        raise SparkMLError(f"{path} is encrypted. Unpack it yourself.")
    for member in members:
        name = member.filename
        if not member.flag_bits & 0x800:  # macOS and Linux write UTF-8 names without saying so
            with suppress(UnicodeError):
                name = name.encode("cp437").decode()
        yield _Member(name, member.file_size, partial(archive.open, member))


class _StrictHeader(tarfile.TarInfo):
    """tarfile takes a missing or garbled header for the end of the archive, and says nothing."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError(str(error)) from None


def _tar_members(file: IO[bytes], path: Location, size: int) -> Iterator[_Member]:
    with tarfile.open(fileobj=file, mode="r:*", tarinfo=_StrictHeader) as archive:
        unpacked = 0
        while member := archive.next():
            archive.members = []  # type: ignore[attr-defined]  # it would keep them all
            unpacked += member.size + tarfile.BLOCKSIZE
            check_expansion(path, size, unpacked)
            if member.isfile():
                yield _Member(member.name, member.size, lambda member=member: archive.extractfile(member))  # type: ignore[misc]
            elif member.islnk() or member.issym():
                folder = posixpath.dirname(member.name) if member.issym() else ""
                yield _Member(member.name, 0, bytes, posixpath.join(folder, member.linkname))
        assert archive.fileobj
        archive.fileobj.read(1 << 20)  # gzip checks its checksum at the end
