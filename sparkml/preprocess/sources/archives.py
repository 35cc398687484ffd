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
import pyarrow.compute as pc

from sparkml.errors import SparkMLError
from sparkml.preprocess.expansion import check_expansion
from sparkml.preprocess.formats import HEAD_BYTES, ends_with, image_format
from sparkml.preprocess.items import LARGEST_FILE, TOO_LARGE, Spool, as_id
from sparkml.preprocess.rows import with_columns
from sparkml.preprocess.sources import tar_shares
from sparkml.preprocess.tree import Share
from sparkml.storage import Location

ENDINGS = (".zip", ".tar", ".tgz", ".tar.gz", ".tbz2", ".tar.bz2", ".txz", ".tar.xz")
NOTE_ENDINGS = (".cls", ".json", ".txt")  # what WebDataset keeps beside an image
UNOPENED = "an archive that was not opened: unpack it first"
ASTRAY = "sparkml:astray"  # the only column for a share that could not be read alone. It has the archive's number.
BROKEN_LINK = "it is a link to a file that is not in the archive"
_LARGEST_NOTE = 64 * 1024


class _Member(NamedTuple):
    name: str
    place: int  # rises from each member to the next
    size: int
    open: Callable[[], Any]
    link: str | None = None  # the member whose content it shares


def name_unopened(ignored: pa.Table) -> pa.Table:
    """Says so in the reason of each ignored archive, which may hold images that the user meant to be read."""
    is_archive = pc.and_(pc.equal(ignored["reason"], "not an image"), ends_with(ignored["id"], ENDINGS))
    return with_columns(ignored, {"reason": pc.if_else(is_archive, UNOPENED, ignored["reason"])})


def _is_zip(head: bytes, path: Location) -> bool:
    return head.startswith(b"PK") and not path.name.lower().endswith(".tar")


def can_divide(path: Location) -> bool:
    """Whether several tasks can each read a share of this archive. A compressed tar can only be read from its start."""
    with path.open() as file:
        head = file.read(tarfile.BLOCKSIZE)
    return _is_zip(head, path) or tar_shares.is_header(head)


def spool_archive(share: Share) -> pa.Table:
    """An item for every member in a share of an archive, image or not.

    The items have these columns too: `note` has the text of a small label file, `link` the name of the member whose
    content a link shares, `archive` the share's `file`, and `place` the member's order in that.
    """
    try:
        return _spooled(share)
    except (SparkMLError, tar_shares.Astray):
        if share.of == 1:
            raise
        return pa.table({ASTRAY: [share.file]})  # reading the whole archive shows whether it is really at fault


def _spooled(share: Share) -> pa.Table:
    path = share.path
    notes: list[str | None] = []
    links: list[str | None] = []
    places: list[int] = []
    with path.open() as file, Spool(share.temporary) as spool:
        is_zip = _is_zip(file.read(2), path)
        file.seek(0)
        try:
            for member in _zip_members(file, share) if is_zip else _tar_members(file, share):
                notes.append(_take(member, spool))
                links.append(_tidy(member.link) if member.link else None)
                places.append(member.place)
        except (zipfile.BadZipFile, tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile) as error:
            cause = str(error).splitlines()[0].rstrip(":")
            raise SparkMLError(
                f"{path} is damaged, cut short, or no archive ({cause}). Copy or download it again."
            ) from None
        except NotImplementedError as error:
            raise SparkMLError(f"{path} cannot be read ({error}). Unpack it yourself.") from None
    more = {
        "note": pa.array(notes, pa.string()),
        "link": pa.array(links, pa.string()),
        "archive": pa.repeat(share.file, len(places)),
        "place": pa.array(places, pa.int64()),
    }
    return with_columns(spool.items(), more)


def _tidy(name: str) -> str:
    return as_id(posixpath.normpath("/" + name.replace("\\", "/")).lstrip("/"))


def _take(member: _Member, spool: Spool) -> str | None:
    name = _tidy(member.name)
    if member.link:
        spool.reject(name, BROKEN_LINK)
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


def _zip_members(file: IO[bytes], share: Share) -> Iterator[_Member]:
    path, archive = share.path, zipfile.ZipFile(file)
    members = [member for member in archive.infolist() if not member.filename.endswith(("/", "\\"))]
    check_expansion(path, share.size, sum(member.file_size for member in members))
    if any(member.flag_bits & 0x1 for member in members):
        raise SparkMLError(f"{path} is encrypted. Unpack it yourself.")
    for place in share.among(len(members)):
        member = members[place]
        name = member.filename
        if not member.flag_bits & 0x800:  # macOS and Linux write UTF-8 names without saying so
            with suppress(UnicodeError):
                name = name.encode("cp437").decode()
        yield _Member(name, place, member.file_size, partial(archive.open, member))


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


def _tar_members(file: IO[bytes], share: Share) -> Iterator[_Member]:
    start, stop = tar_shares.bounds(file, share)
    if start is None or start == stop:
        return
    file.seek(start)
    with tarfile.open(fileobj=file, mode="r:*" if share.of == 1 else "r:", tarinfo=_StrictHeader) as archive:
        unpacked = 0
        while member := archive.next():
            archive.members = []  # type: ignore[attr-defined]  # it would keep them all
            unpacked += member.size + tarfile.BLOCKSIZE
            check_expansion(share.path, share.size, unpacked * share.of)
            if member.isfile():
                content = lambda member=member: archive.extractfile(member)  # noqa: E731
                yield _Member(member.name, member.offset, member.size, content)
            elif member.islnk() or member.issym():
                folder = posixpath.dirname(member.name) if member.issym() else ""
                yield _Member(member.name, member.offset, 0, bytes, posixpath.join(folder, member.linkname))
            if stop is not None and archive.offset >= stop:
                break
        if stop is not None and archive.offset != stop:
            raise tar_shares.Astray
        assert archive.fileobj
        archive.fileobj.read(1 << 20)  # gzip checks its checksum at the end
