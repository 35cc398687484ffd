"""The ledger: the list of the files that sparkml wrote for one output.

sparkml deletes or replaces a stored file only if a ledger lists it. A file is listed before it is written and until
after it is deleted, so whatever an interruption leaves behind is still known to be ours.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import PurePosixPath

import xxhash

from sparkml.errors import SparkMLError, check_format_version
from sparkml.storage.location import Location, NotAFile

FORMAT_VERSION = 1
FOLDER = ".sparkml"
_BLOCK = 2**20


@dataclass(frozen=True)
class File:
    """A file that sparkml wrote.

    Attributes:
        name: Its path below the ledger's folder.
        size: Its length in bytes.
        checksum: The XXH3-64 of its content. Leave it and `size` out where the name holds a digest or a random token.
            Such a file stays ours even when it is damaged.
    """

    name: str
    size: int | None = None
    checksum: str | None = None

    def __post_init__(self) -> None:
        path = PurePosixPath(self.name)
        if path.is_absolute() or not path.parts or ".." in path.parts:
            raise ValueError(f"{self.name!r} is not a path inside the folder")

    @classmethod
    def holding(cls, name: str, data: bytes) -> File:
        """The entry for a file that will hold `data`."""
        return cls(name, len(data), xxhash.xxh3_64_hexdigest(data))

    @classmethod
    def like(cls, name: str, source: Location) -> File:
        """The entry for a file that will hold what `source` holds now."""
        digest, size = xxhash.xxh3_64(), 0
        with source.open() as content:
            while block := content.read(_BLOCK):
                digest.update(block)
                size += len(block)
        return cls(name, size, digest.hexdigest())

    def fault(self, path: Location, *, read: bool = True) -> str | None:
        """How the file at `path` differs from this one, as in "is missing". Without `read`, only its size counts."""
        entry = path.stat()
        if entry is None or entry.is_folder:
            return "is missing"
        if self.size is not None and entry.size != self.size:
            return f"has {entry.size:,} bytes, not {self.size:,}"
        try:
            is_sound = not read or self.checksum is None or File.like(self.name, path).checksum == self.checksum
        except NotAFile:
            is_sound = False
        return None if is_sound else "fails its checksum"


@dataclass
class Ledger:
    """What sparkml wrote for one output. It is stored in the hidden folder `.sparkml`.

    Attributes:
        folder: The folder that the files are in.
        name: Which output of that folder this is, such as "dataset".
        files: The files that make up the output now.
        spare: Files of ours that are no part of it: they are on their way in, or on their way out.
        is_stored: Whether the ledger itself is in storage.
    """

    folder: Location
    name: str
    files: list[File] = field(default_factory=list)
    spare: list[File] = field(default_factory=list)
    is_stored: bool = False

    @classmethod
    def read(cls, folder: Location, name: str) -> Ledger:
        """The stored ledger, or an empty one.

        Raises:
            SparkMLError: If it is damaged.
        """
        ledger = cls(folder, name)
        try:
            stored = ledger.path.read_json()
            check_format_version(str(ledger.path), stored["format_version"], FORMAT_VERSION)
            files = [File(**each) for each in stored["files"]]
            spare = [File(**each) for each in stored["spare"]]
        except (FileNotFoundError, NotADirectoryError):
            return ledger
        except SparkMLError:
            raise
        except (ValueError, KeyError, TypeError) as error:
            raise SparkMLError(
                f"{ledger.path} is damaged ({error}). It lists the files that sparkml wrote in {folder}. Restore it "
                "from a copy, or delete it: sparkml then leaves alone any file that it cannot tell is its own."
            ) from None
        return cls(folder, name, files, spare, is_stored=True)

    @staticmethod
    def names_in(folder: Location) -> list[str]:
        """The names of a folder's ledgers."""
        return [name.removesuffix(".json") for name in (folder / FOLDER).names() if name.endswith(".json")]

    @property
    def path(self) -> Location:
        """Where the ledger itself is stored."""
        return self.folder / FOLDER / f"{self.name}.json"

    def adopt(self, files: Iterable[File]) -> None:
        """Takes over the files that a manifest or a journal vouches for. The first release wrote no ledgers."""
        self.files = list(dict.fromkeys([*self.files, *files]))

    def require_folder(self, what: str) -> None:
        """Refuses to begin an output among somebody else's files.

        Args:
            what: The kind of output, as in "a dataset".
        """
        require_folder(self.folder, what, is_ours=self.is_stored or bool(self.files))

    def require_free(self, names: Iterable[str]) -> None:
        """Refuses if writing these files would replace one that is not ours."""
        for name in self.foreign(names):
            is_listed = any(file.name == name for file in (*self.files, *self.spare))
            found = "has changed since sparkml wrote it" if is_listed else "was not written by sparkml"
            raise SparkMLError(
                f"{self.folder / name} {found}, so it is not replaced. Move it away, or choose another output."
            )

    def foreign(self, names: Iterable[str]) -> list[str]:
        """Those of the names that are taken by something that this ledger does not list, or lists differently."""
        listed = defaultdict(list)
        for file in (*self.files, *self.spare):
            listed[file.name].append(file)
        present: dict[Location, set[str]] = {}
        found = []
        for name in names:
            path = self.folder / name
            if path.parent not in present:
                present[path.parent] = set(path.parent.names())
            if path.name in present[path.parent] and all(file.fault(path) for file in listed[name]):
                found.append(name)
        return found

    def announce(self, files: list[File]) -> None:
        """The first step of replacing an output: checks that the names are free, and lists the files as spare."""
        self.require_free(file.name for file in files)
        self._store(self.files, list(dict.fromkeys([*self.spare, *files])))

    def commit(self, files: list[File]) -> None:
        """The last step: these files become the output, and all others of ours are deleted."""
        names = {file.name for file in files}
        self._store(files, [file for file in (*self.files, *self.spare) if file.name not in names])
        self.sweep()

    def write(self, contents: Mapping[str, bytes]) -> None:
        """Replaces the output with these files, given by name."""
        files = [File.holding(name, data) for name, data in contents.items()]
        self.announce(files)
        for name, data in contents.items():
            (self.folder / name).write(data)
        self.commit(files)

    def sweep(self) -> None:
        """Deletes the spare files."""
        if self.spare:
            needed = {file.name for file in self.files}
            self._delete([file for file in self.spare if file.name not in needed], check=True)
            self._store(self.files, [])

    def remove(self, *, check: bool = True) -> None:
        """Deletes the whole output, and then the ledger.

        Args:
            check: Spares any file that has changed since it was written. That takes reading it.
        """
        self._delete([*self.files, *self.spare], check)
        self.path.delete_file()
        self.files, self.spare, self.is_stored = [], [], False

    def faults(self, *, read: bool = True) -> list[str]:
        """A sentence on each file of the output that is missing or damaged. Without `read`, only sizes count."""
        found = ((file, file.fault(self.folder / file.name, read=read)) for file in self.files)
        return [f"{self.folder / file.name} {fault}." for file, fault in found if fault]

    def _delete(self, files: list[File], check: bool) -> None:
        for file in files:
            path = self.folder / file.name
            if not check or file.checksum is None or file.fault(path) is None:
                path.delete_file()
        # A folder directly below the ledger's own may be shared with another output that is being written.
        inner = {parent for file in files for parent in PurePosixPath(file.name).parents if len(parent.parts) > 1}
        for parent in sorted(inner, reverse=True):
            (self.folder / str(parent)).delete_if_empty()

    def _store(self, files: list[File], spare: list[File]) -> None:
        if self.is_stored and (files, spare) == (self.files, self.spare):
            return
        stored = {"files": list(map(asdict, files)), "spare": list(map(asdict, spare))}
        self.path.write_json({"format_version": FORMAT_VERSION, **stored}, durable=bool(spare))
        self.files, self.spare, self.is_stored = files, spare, True


def require_folder(folder: Location, what: str, *, is_ours: bool) -> None:
    """Refuses an output folder that is a file, or that holds files and is not ours.

    Args:
        folder: The output.
        what: The kind of output, as in "a search".
        is_ours: Whether a ledger, a manifest or a journal shows that the folder already holds such an output.
    """
    entry = folder.stat()
    if entry and not entry.is_folder:
        raise SparkMLError(f"{folder} is a file, and {what} needs a folder. Choose another output.")
    others = [] if is_ours else [name for name in folder.names() if not name.startswith(".")]
    if others:
        raise SparkMLError(
            f"{folder} is not {what}, and already holds other files, such as {others[0]}. "
            "Choose a new or empty folder as the output."
        )
