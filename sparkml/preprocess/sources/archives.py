"""Reads the members of zip and tar files into spools. Nothing is unpacked, so no member's name can reach a path."""

from __future__ import annotations

import gzip
import lzma
import posixpath
import shutil
import tarfile
import uuid
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from sparkml.errors import SparkMLError
from sparkml.logs import log
from sparkml.preprocess.expansion import check_expansion
from sparkml.preprocess.formats import HEAD_BYTES, ends_with, image_format
from sparkml.preprocess.items import LARGEST_FILE, NOT_AN_IMAGE, TOO_LARGE, Spool
from sparkml.preprocess.rows import with_columns
from sparkml.preprocess.sources import tar_shares
from sparkml.preprocess.sources.member_names import MemberNames, tidy
from sparkml.preprocess.tree import Share
from sparkml.storage import Location

ENDINGS = (".zip", ".tar", ".tgz", ".tar.gz", ".tbz2", ".tar.bz2", ".txz", ".tar.xz")
NOTE_ENDINGS = (".cls", ".json", ".txt")  # what WebDataset keeps beside an image
UNOPENED = "an archive that was not opened: unpack it first"
ASTRAY = "sparkml:astray"  # the only column for a share that could not be read alone. It has the archive's number.
BROKEN_LINK = "it is a link to a file that is not in the archive"
_DAMAGE = (zipfile.BadZipFile, tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile, UnicodeError)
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


def _is_zip(head: bytes, name: str) -> bool:
    return head.startswith(b"PK") and not name.lower().endswith(".tar")


def can_divide(path: Location) -> bool:
    """Whether several tasks can each read a share of this archive. A compressed tar can only be read from its start."""
    with path.open() as file:
        head = file.read(tarfile.BLOCKSIZE)
    return _is_zip(head, path.name) or tar_shares.is_header(head)


def spool_archive(encoding: str | None, share: Share) -> pa.Table:
    """An item for every member in a share of an archive, image or not. `encoding` is the option `text_encoding`.

    The items have these columns too: `note` has the text of a small label file, `link` the name of the member whose
    content a link shares, `archive` the share's `file`, and `place` the member's order in that. A member that is
    an archive itself is copied to the file `inner` in the temporary folder.
    """
    try:
        return _spooled(share, MemberNames(encoding))
    except (SparkMLError, tar_shares.Astray):
        if share.of == 1:
            raise
        return pa.table({ASTRAY: [share.file]})  # reading the whole archive shows whether it is really at fault


def _spooled(share: Share, names: MemberNames) -> pa.Table:
    inner: list[bytes | None] = []
    notes: list[str | None] = []
    links: list[str | None] = []
    places: list[int] = []
    with share.path.open() as file, Spool(share.temporary) as spool:
        is_zip = _is_zip(file.read(2), share.name)
        file.seek(0)
        try:
            for member in (_zip_members if is_zip else _tar_members)(file, share, names):
                is_archive = member.name.lower().endswith(ENDINGS) and not (member.link or share.outer)
                inner.append(_copy_out(member, spool, share.temporary) if is_archive else None)
                notes.append(None if is_archive else _take(member, spool))
                links.append(tidy(member.link) if member.link else None)
                places.append(member.place)
        except _DAMAGE as error:
            cause = (str(error) or type(error).__name__).splitlines()[0].rstrip(":")
            raise SparkMLError(
                f"{share} is damaged, cut short, or no archive ({cause}). Copy or download it again."
            ) from None
        except NotImplementedError as error:
            raise SparkMLError(f"{share} cannot be read ({error}). Unpack it yourself.") from None
    if names.doubtful:
        log.warning(
            f"Names in {share} are not UTF-8, and one was read as {names.doubtful!r}. If that is wrong, name their "
            'encoding, as in text_encoding="shift_jis" or "gbk".'
        )
    more = {
        "inner": pa.array(inner, pa.binary()),
        "note": pa.array(notes, pa.string()),
        "link": pa.array(links, pa.string()),
        "archive": pa.repeat(share.file, len(places)),
        "place": pa.array(places, pa.int64()),
    }
    return with_columns(spool.items(), more)


def _copy_out(member: _Member, spool: Spool, temporary: Location) -> bytes:
    name = f"inner/{uuid.uuid4().hex[:12]}"
    with member.open() as content, (temporary / name).writer() as copy:
        shutil.copyfileobj(content, copy, 2**20)
    spool.reject(tidy(member.name), NOT_AN_IMAGE)
    return name.encode()


def _check_expansion(share: Share, unpacked: int) -> None:
    """Archives inside an archive share its limit, each by its size."""
    if share.outer:
        check_expansion(share.outer.name, share.outer.size, unpacked * share.outer.inner_size // max(1, share.size))
    else:
        check_expansion(share.path, share.size, unpacked)


def _take(member: _Member, spool: Spool) -> str | None:
    name = tidy(member.name)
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


def _zip_members(file: IO[bytes], share: Share, names: MemberNames) -> Iterator[_Member]:
    archive = zipfile.ZipFile(file)
    members = archive.infolist()
    _check_expansion(share, sum(member.file_size for member in members))
    if any(member.flag_bits & 0x1 for member in members):
        raise SparkMLError(f"{share} is encrypted. Unpack it yourself.")
    for place in share.among(len(members)):
        member = members[place]
        if member.header_offset < 0:
            raise zipfile.BadZipFile("a member lies before its start")
        if not (name := names.of_zip(member)).endswith("/"):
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


def _tar_members(file: IO[bytes], share: Share, names: MemberNames) -> Iterator[_Member]:
    start, stop = tar_shares.bounds(file, share)
    if start is None or start == stop:
        return
    file.seek(start)
    with tarfile.open(fileobj=file, mode="r:*" if share.of == 1 else "r:", tarinfo=_StrictHeader) as archive:
        unpacked = 0
        while member := archive.next():
            archive.members = []  # type: ignore[attr-defined]  # it would keep them all
            unpacked += member.size + tarfile.BLOCKSIZE
            _check_expansion(share, unpacked * share.of)
            name = names.of_tar(member.name)
            if member.isfile():
                content = lambda member=member: archive.extractfile(member)  # noqa: E731
                yield _Member(name, member.offset, member.size, content)
            elif member.islnk() or member.issym():
                folder = posixpath.dirname(name) if member.issym() else ""
                yield _Member(name, member.offset, 0, bytes, posixpath.join(folder, names.of_tar(member.linkname)))
            if stop is not None and archive.offset >= stop:
                break
        if stop is not None and archive.offset != stop:
            raise tar_shares.Astray
        assert archive.fileobj
        archive.fileobj.read(1 << 20)  # gzip checks its checksum at the end
