"""The folder that an export goes into, and what is there already."""

from __future__ import annotations

import re
from dataclasses import dataclass

from sparkml.errors import SparkMLError
from sparkml.exporting.record import ExportRecord
from sparkml.storage import Local, Location
from sparkml.storage.ledger import File, Ledger, require_folder

_LEDGER = "export"
_LOADED_FIRST = "saved_model.pb"  # TensorFlow Serving may look at any moment, so this is written last


@dataclass(frozen=True)
class Destination:
    """One export's folder, with the list of the files that sparkml wrote there."""

    ledger: Ledger

    @classmethod
    def at(cls, folder: Location) -> Destination:
        """The folder as it is now."""
        return cls(Ledger.read(folder, _LEDGER))

    @classmethod
    def latest_version(cls, output: Location) -> Destination:
        """The numbered folder in `output` with the highest number, or `1` if there is none."""
        numbered = [name for name in output.names() if re.fullmatch("[0-9]+", name)]
        require_folder(output, "a folder of versions", is_ours=bool(numbered))
        return cls.at(output / max(numbered, key=int, default="1"))

    @property
    def folder(self) -> Location:
        """Where the files are."""
        return self.ledger.folder

    def free_version(self) -> Destination:
        """This version if it has not been begun or was left half written, and otherwise the next."""
        is_taken = bool(self.ledger.files) if self.ledger.is_stored else self.folder.exists()
        return Destination.at(self.folder.parent / str(int(self.folder.name) + 1)) if is_taken else self

    def record(self) -> ExportRecord | None:
        """That of the export which is there, if it is whole."""
        is_whole = self.ledger.files and not self.ledger.faults()
        return ExportRecord.read(self.folder) if is_whole else None

    def require_room(self, *, overwrite: bool) -> None:
        """Refuses a folder that holds anything else than an export which may be replaced."""
        self.ledger.require_folder("an export")
        if self.ledger.files and not overwrite:
            raise SparkMLError(
                f"{self.folder} holds an export of another model, of other settings, or with changed files. Pass "
                "overwrite=True to replace it, or choose another output."
            )

    def fill(self, made: Local) -> None:
        """Makes the files in a local folder this export."""
        names = sorted(made.files_below(), key=lambda name: name == _LOADED_FIRST)
        files = [File.like(name, made / name) for name in names]
        self.ledger.announce(files)
        for name in names:
            (made / name).copy_to(self.folder / name)
        self.ledger.commit(files)
