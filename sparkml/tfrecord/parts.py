"""The part files that `tfrecord.write` keeps in a folder. A reader sees the old ones or the new ones, never both."""

from __future__ import annotations

import re
import uuid
from collections.abc import Sequence

from sparkml.errors import SparkMLError, some
from sparkml.logs import log
from sparkml.storage import Location
from sparkml.storage.ledger import File, Ledger
from sparkml.tfrecord.files import looks_like_records

LEDGER = "tfrecords"
_FIRST_PART = re.compile(r"(part-[0-9a-f]{8})-00000(\.tfrecords(?:\.gz)?)")


def unpublished(folder: Location) -> set[str]:
    """The files that an interrupted write left in a folder, which no reader should take."""
    ledger = Ledger.read(folder, LEDGER)
    if missing := sorted({file.name for file in ledger.files} - set(folder.names())):
        log.warning(f"{folder} lacks some of the files that were written there, and so their rows: {some(missing)}.")
    return {file.name for file in ledger.spare}


class Parts:
    """One write into a folder. Making one checks the folder, and changes nothing.

    Args:
        folder: The output.
        overwrite: Whether the parts of an earlier write may be replaced.

    Raises:
        SparkMLError: If the folder holds other files, or holds parts and `overwrite` is false.
    """

    def __init__(self, folder: Location, overwrite: bool) -> None:
        self._ledger = ledger = Ledger.read(folder, LEDGER)
        present = [name for name in folder.names() if not name.startswith((".", "_"))]
        self._unlisted = present if not ledger.is_stored and _are_first_release_parts(folder, present) else []
        others = [name for name in ledger.foreign(present) if name not in self._unlisted]
        if others:
            raise SparkMLError(f"{folder} already holds other files, such as {others[0]}. Choose an empty folder.")
        has_rows = bool(self._unlisted) or any(file.name in present for file in ledger.files)
        if has_rows and not overwrite:
            raise SparkMLError(f"{folder} already holds TFRecord files. Pass overwrite=True to replace them.")

    def publish(self, drafts: Sequence[Location], ending: str) -> None:
        """Moves finished files in under new names that have this `ending`, and removes the old parts."""
        ledger, folder, token = self._ledger, self._ledger.folder, uuid.uuid4().hex[:8]
        files = [File(f"part-{token}-{index:05}{ending}") for index in range(len(drafts))]
        try:
            ledger.announce(files)
            for draft, file in zip(drafts, files, strict=True):
                draft.move_to(folder / file.name)
            self._set_unlisted_aside(folder / f".replaced-{token}")
            ledger.commit(files)
        finally:
            # Other tools read no ledger. After Ctrl-C, this leaves them the one set that the stored ledger counts.
            Ledger.read(folder, LEDGER).sweep()

    def _set_unlisted_aside(self, aside: Location) -> None:
        for name in self._unlisted:
            (self._ledger.folder / name).move_to(aside / name)
        if self._unlisted:
            log.warning(f"Nothing shows that sparkml wrote the old files, so they were moved to {aside}, not deleted.")


def _are_first_release_parts(folder: Location, names: list[str]) -> bool:
    """Whether a folder looks just as the first release left one, which kept no ledger. Looks are no proof."""
    first = _FIRST_PART.fullmatch(names[0]) if names else None
    if not first or names != [f"{first[1]}-{index:05}{first[2]}" for index in range(len(names))]:
        return False
    with (folder / names[0]).open() as file:
        head = file.read(1024)
    return not head or looks_like_records(head)
