"""Where things are stored, which files there are sparkml's own, and what to say when storing fails."""

# A stored transform may hold a location, and its pickle names these classes as members of this package.
from sparkml.storage.location import Entry, Local, Location, NotAFile, PathLike, Remote, StorageError, locate

__all__ = ["Entry", "Local", "Location", "NotAFile", "PathLike", "Remote", "StorageError", "locate"]
