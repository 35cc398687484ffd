"""Files and folders, local or behind a URI. Every stored thing is read and written through `Location`."""

from __future__ import annotations

import errno
import json
import os
import random
import re
import shutil
import stat
import tempfile
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache, wraps
from pathlib import Path
from typing import IO, Any, NamedTuple, Self, TypeVar, cast
from urllib.parse import unquote

from typing_extensions import override

from sparkml.errors import SparkMLError, UsageError
from sparkml.redaction import without_secrets

_SCHEMES = {"s3": "s3", "s3a": "s3", "gs": "gs", "hdfs": "hdfs"}
_BLOCK = 2**16


class StorageError(SparkMLError, OSError):
    """A remote store refused, or did not answer for long."""


class NotAFile(OSError):
    """A pipe, a socket or a device stands where a file should. Reading one might never end."""


class Entry(NamedTuple):
    """A file or a folder, as a listing shows it."""

    name: str
    is_folder: bool
    size: int
    modified: int  # nanoseconds
    changed: int = 0  # the same for its last change of any kind, which no tool can set back. Only disks keep it.


@dataclass(frozen=True)
class Location(ABC):
    """A file or folder. It pickles as its address, so it can travel to executors.

    A missing file raises FileNotFoundError. A missing folder lists as empty. A write appears whole or not at all.
    """

    path: str

    def __truediv__(self, name: str) -> Self:
        return replace(self, path=f"{self.path.rstrip('/')}/{name}")

    @property
    def name(self) -> str:
        """The last part of its path."""
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> Self:
        """The folder that holds it."""
        return replace(self, path=self.path.rpartition("/")[0] or "/")

    @abstractmethod
    def stat(self) -> Entry | None:
        """What is here, or None if there is nothing."""

    @abstractmethod
    def entries(self) -> list[Entry]:
        """What this folder holds, in any order. A missing folder holds nothing."""

    def scan(self) -> Iterator[Entry]:
        """`entries`, one at a time. On a disk, that takes no memory however large the folder is."""
        return iter(self.entries())

    @abstractmethod
    def open(self) -> IO[bytes]:
        """Opens this file for reading."""

    @abstractmethod
    def create(self) -> IO[bytes]:
        """Opens this file for writing, and makes its folders. Readers may see it half written."""

    @abstractmethod
    def move_to(self, target: Location) -> None:
        """Renames a file within one file system, replacing any file at `target`."""

    @abstractmethod
    def delete(self) -> None:
        """Removes a file or a whole folder, if it is there."""

    @abstractmethod
    def delete_file(self) -> None:
        """Removes a file, if it is there. It never removes a folder."""

    @abstractmethod
    def delete_if_empty(self) -> None:
        """Removes a folder that holds nothing. On remote storage, nobody may be writing into it meanwhile."""

    def files_below(self) -> list[str]:
        """The relative path of every file in this folder and in the folders inside it."""
        names = []
        for entry in sorted(self.entries()):
            if entry.is_folder:
                names += [f"{entry.name}/{name}" for name in (self / entry.name).files_below()]
            else:
                names.append(entry.name)
        return names

    def exists(self) -> bool:
        """Whether there is a file or a folder here."""
        return self.stat() is not None

    def names(self) -> list[str]:
        """The sorted names in this folder. A missing folder has none."""
        return sorted(entry.name for entry in self.entries())

    def read(self) -> bytes:
        """The whole of this file."""
        with self._open() as file:
            return file.read()

    def read_json(self) -> Any:
        """The JSON value in this file."""
        return json.loads(self.read())

    @property
    def _writes_whole(self) -> bool:
        return False

    @contextmanager
    def writer(self, *, durable: bool = False) -> Iterator[IO[bytes]]:
        """`durable` also waits for the disk, so that the file survives a power cut."""
        if self._writes_whole:  # gathered here, so that a failed upload can be tried again
            with tempfile.NamedTemporaryFile(prefix="sparkml-upload-") as gathered:
                yield gathered.file
                gathered.flush()
                Local(gathered.name).copy_to(self)
            return
        draft = self.parent / f".{uuid.uuid4().hex[:12]}.part"
        try:
            with draft.create() as file:
                yield file
                if durable and isinstance(self, Local):
                    file.flush()
                    os.fsync(file.fileno())
            draft.move_to(self)
        except BaseException:
            with suppress(OSError):
                draft.delete()
            raise

    def write(self, data: bytes, *, durable: bool = False) -> None:
        """Replaces this file, so that readers see all of the data or none. With `durable` it survives a power cut."""
        with self.create() if self._writes_whole else self.writer(durable=durable) as file:
            file.write(data)

    def write_json(self, value: Any, *, durable: bool = False, indent: int | None = None) -> None:
        """Writes a JSON value, as `write` does bytes."""
        self.write(json.dumps(value, indent=indent).encode(), durable=durable)

    def copy_to(self, target: Location) -> None:
        """Copies a file or a whole folder, between any two file systems."""
        self.copy_entry(target, self.stat())

    def copy_entry(self, target: Location, entry: Entry | None) -> None:
        """Copies this file or folder to `target`. Its `entry` is passed in, which saves asking the storage."""
        if entry and entry.is_folder:
            for each in self.entries():
                (self / each.name).copy_entry(target / each.name, each)
        elif isinstance(self, Local) and isinstance(target, Local):
            self._copy_file(target)
        else:
            _patiently(Location._copy_file)(self, target)

    def _copy_file(self, target: Location) -> None:
        with self._open() as source, target.create() as copy:
            shutil.copyfileobj(source, copy, 1 << 20)

    def _open(self) -> IO[bytes]:
        """`open`, tried only once."""
        return self.open()

    def fetch(self, scratch: Path) -> Path:
        """A local path with this content, for reading. It is a copy at `scratch` only if it has to be."""
        self.copy_to(Local(str(scratch)))
        return scratch


def _open_regular_file(path: str, flags: int) -> int:
    """Opens a file and returns its descriptor. Opening a pipe in the usual way would wait for a writer."""
    try:
        descriptor = os.open(path, flags | os.O_NONBLOCK | os.O_NOCTTY)
    except OSError as error:
        if error.errno != errno.ENXIO:  # what a socket answers, or a device that is not there
            raise
    else:
        mode = os.fstat(descriptor).st_mode
        if stat.S_ISREG(mode) or stat.S_ISDIR(mode):  # reading a folder fails by itself
            return descriptor
        os.close(descriptor)
    raise NotAFile(errno.EINVAL, "It is a pipe, a socket or a device, and not a file", path)


PathLike = str | os.PathLike[str] | Location  # users never make a Location


@dataclass(frozen=True)
class Local(Location):
    """Goes through `os`, not pyarrow.fs, which has no fsync and cannot list names that are not UTF-8."""

    def __str__(self) -> str:
        return self.path

    def __truediv__(self, name: str) -> Local:
        return Local(f"{self.path.rstrip('/')}/{name}")

    @override
    def stat(self) -> Entry | None:
        try:
            found = os.stat(self.path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        return Entry(self.name, os.path.isdir(self.path), found.st_size, found.st_mtime_ns, found.st_ctime_ns)

    @override
    def names(self) -> list[str]:
        try:
            return sorted(os.listdir(self.path))
        except (FileNotFoundError, NotADirectoryError):
            return []

    @override
    def entries(self) -> list[Entry]:
        return list(self.scan())

    @override
    def scan(self) -> Iterator[Entry]:
        with suppress(FileNotFoundError), os.scandir(self.path) as listing:
            for item in listing:
                try:
                    found = item.stat()
                    yield Entry(item.name, item.is_dir(), found.st_size, found.st_mtime_ns, found.st_ctime_ns)
                except OSError:
                    if item.is_symlink():  # a broken link is listed, so that whoever opens it can say so
                        yield Entry(item.name, False, 0, 0)

    @override
    def open(self) -> IO[bytes]:
        return open(self.path, "rb", opener=_open_regular_file)

    @override
    def read(self) -> bytes:
        descriptor = _open_regular_file(self.path, os.O_RDONLY)  # a file object doubles the cost of a small file
        try:
            head = os.read(descriptor, _BLOCK)
            if not (more := os.read(descriptor, 1)):
                return head
            with open(descriptor, "rb", buffering=0, closefd=False) as file:
                return b"".join((head, more, file.read()))
        except OSError as error:
            error.filename = self.path
            raise
        finally:
            os.close(descriptor)

    @override
    def create(self) -> IO[bytes]:
        try:
            return open(self.path, "wb", _BLOCK)
        except FileNotFoundError:
            os.makedirs(self.parent.path, exist_ok=True)
            return open(self.path, "wb", _BLOCK)

    @override
    def move_to(self, target: Location) -> None:
        try:
            os.replace(self.path, target.path)
        except FileNotFoundError:
            os.makedirs(target.parent.path, exist_ok=True)
            os.replace(self.path, target.path)

    @override
    def delete(self) -> None:
        if os.path.isdir(self.path) and not os.path.islink(self.path):
            shutil.rmtree(self.path, ignore_errors=True)
        else:
            self.delete_file()

    @override
    def delete_file(self) -> None:
        with suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError):
            os.unlink(self.path)

    @override
    def delete_if_empty(self) -> None:
        with suppress(OSError):
            os.rmdir(self.path)

    @override
    def fetch(self, scratch: Path) -> Path:
        return Path(self.path)


@cache
def _connect(uri: str, process: int) -> Any:
    """Keyed by process, because a client's connections do not survive a fork."""
    from pyarrow import fs

    try:
        if uri.startswith("s3:"):
            with suppress(ValueError):  # pyarrow 14 lacks it, and takes three requests for the smallest write
                return fs.FileSystem.from_uri(f"{uri}{'&' if '?' in uri else '?'}allow_delayed_open=true")[0]
        return fs.FileSystem.from_uri(uri)[0]
    except ValueError as error:
        raise UsageError(f"{uri} cannot be opened: {error}") from None


_Method = TypeVar("_Method", bound=Callable[..., Any])
_PAUSES = (0.2, 0.5, 1, 2, 4, 8, 12)
_LASTING = re.compile(
    "ACCESS_DENIED|SIGNATURE_DOES_NOT_MATCH|INVALID_ACCESS_KEY|NO_SUCH_BUCKET|HTTP status 40[013]|Unable to load|"
    "PERMISSION_DENIED|UNAUTHENTICATED"
)


def _pause_after(tries: Any) -> float:
    """tenacity's own random pauses would draw from the generator that a trial's seed has set."""
    return _PAUSES[min(tries.attempt_number, len(_PAUSES)) - 1] * random.SystemRandom().uniform(0.7, 1.3)


def _is_local_kind(error: OSError) -> bool:
    """Whether an error means on a remote store what it means on a disk, so that callers can handle it as it is."""
    is_plain = error.errno in (errno.ENOENT, errno.EACCES, errno.ENOSPC)
    return is_plain or isinstance(error, FileNotFoundError | StorageError)


def _may_pass(error: BaseException) -> bool:
    return isinstance(error, OSError) and not _is_local_kind(error) and not _LASTING.search(str(error))


def _patiently(method: _Method) -> _Method:
    """Tries for half a minute, unless waiting cannot help. Only for what may safely be done twice."""

    @wraps(method)
    def patient(*arguments: Any, **options: Any) -> Any:
        import tenacity  # it takes longer to import than all that a trial on local storage needs

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_may_pass),
            wait=_pause_after,
            stop=tenacity.stop_after_attempt(len(_PAUSES) + 1),
            reraise=True,
        )
        try:
            return retrying(method, *arguments, **options)
        except OSError as error:
            if _is_local_kind(error):
                raise
            raise StorageError(without_secrets(f"{arguments[0]}: {error}")) from None

    return cast(_Method, patient)


@dataclass(frozen=True)
class Remote(Location):
    """A place in object storage or HDFS, reached through `pyarrow.fs`."""

    scheme: str
    authority: str = field(repr=False)  # may hold credentials, as may the query
    query: str = field(repr=False)

    def __str__(self) -> str:
        return f"{self.scheme}://{self._host}{self.path}"

    @property
    def _host(self) -> str:
        return self.authority.rpartition("@")[2]

    @property
    def _writes_whole(self) -> bool:
        return self.scheme in ("s3", "gs")

    @property
    def key(self) -> str:
        """Its path as `pyarrow.fs` takes it."""
        return (self._host + self.path).rstrip("/") if self._writes_whole else self.path

    @property
    def _fs(self) -> Any:
        return _connect(f"{self.scheme}://{self.authority}/" + (self.query and f"?{self.query}"), os.getpid())

    @staticmethod
    def _entry(info: Any) -> Entry:
        return Entry(info.base_name, not info.is_file, info.size or 0, info.mtime_ns or 0)

    read = _patiently(Location.read)
    write = _patiently(Location.write)

    @_patiently
    @override
    def stat(self) -> Entry | None:
        info = self._fs.get_file_info(self.key)
        return None if info.type.name == "NotFound" else self._entry(info)

    @_patiently
    @override
    def entries(self) -> list[Entry]:
        from pyarrow import fs

        return [self._entry(info) for info in self._fs.get_file_info(fs.FileSelector(self.key, allow_not_found=True))]

    @override
    def open(self) -> IO[bytes]:
        return _patiently(Remote._open)(self)

    def _open(self) -> IO[bytes]:
        return self._fs.open_input_file(self.key)

    @override
    def create(self) -> IO[bytes]:
        if not self._writes_whole:
            self._fs.create_dir(self.parent.key)
        return self._fs.open_output_stream(self.key, compression=None)

    @_patiently
    @override
    def move_to(self, target: Location) -> None:
        assert isinstance(target, Remote)
        if not self._writes_whole and target.parent != self.parent:
            self._fs.create_dir(target.parent.key)
        try:
            self._fs.move(self.key, target.key)
        except FileNotFoundError:
            if not target.exists():  # else an earlier try did it, and only its answer was lost
                raise

    @_patiently
    @override
    def delete_file(self) -> None:
        with suppress(FileNotFoundError):
            self._fs.delete_file(self.key)

    @override
    def delete(self) -> None:
        if entry := self.stat():
            self._delete_folder() if entry.is_folder else self.delete_file()

    @override
    def delete_if_empty(self) -> None:
        if not self.entries():
            self._delete_folder()

    @_patiently
    def _delete_folder(self) -> None:
        with suppress(FileNotFoundError):
            self._fs.delete_dir(self.key)


def locate(path: PathLike) -> Location:
    """Reads a path as users give it. A bare path is local, and is made absolute here."""
    if isinstance(path, Location):
        return path
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise UsageError(f"Expected a path or a URI, but got {path!r}.")
    text = os.fspath(path)
    if "\0" in text:
        raise UsageError(f"The path {text!r:.200} holds a NUL character. In YAML, put a path in single quotes.")
    if text.startswith("file:/"):
        return Local(os.path.abspath("/" + unquote(text.removeprefix("file:").removeprefix("//localhost")).lstrip("/")))
    scheme, is_uri, rest = text.partition("://")
    if not is_uri:
        return Local(os.path.abspath(os.path.expanduser(text)))
    if scheme not in _SCHEMES:
        raise UsageError(f"{scheme}:// is not supported. Use a local path, or one of: file, {', '.join(_SCHEMES)}.")
    rest, _, query = rest.partition("?")
    authority, _, below = rest.partition("/")
    if "@" not in authority and not re.fullmatch(r"[^:]*(:\d+)?", authority):
        raise UsageError(
            f"A {scheme}:// path seems to hold a secret with a `/` in it. Write that as %2F, or better, give "
            "credentials through the environment."
        )
    return Remote("/" + below.strip("/"), _SCHEMES[scheme], authority, query)
