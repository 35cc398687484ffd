"""Which MLflow store a search uses, and the note in its folder that links it to its run there."""

from __future__ import annotations

import os
import sys
from typing import Any

from sparkml.errors import UsageError
from sparkml.redaction import HIDDEN
from sparkml.storage import Location

LINK = "mlflow.json"
_SQLITE = "sqlite:///"
NONE = "none"  # as a tracking URI: log nothing


def sqlite_path(uri: str) -> str | None:
    return uri.removeprefix(_SQLITE).partition("?")[0] if uri.startswith(_SQLITE) else None


def check_uri(uri: str) -> str:
    """The URI, with a relative SQLite path made absolute."""
    if uri == NONE:
        return uri
    if (path := sqlite_path(uri)) is not None:
        if path in ("", ":memory:"):
            raise UsageError(f"The MLflow store {uri} would not outlive the search. Use sqlite:///mlflow.db.")
        return uri.replace(_SQLITE + path, _SQLITE + os.path.abspath(os.path.expanduser(path)))
    is_folder = uri.startswith("file:") or not ("://" in uri or uri.startswith("databricks"))
    if is_folder and os.environ.get("MLFLOW_ALLOW_FILE_STORE", "").lower() not in ("true", "1"):
        raise UsageError(
            f"MLflow does not keep runs in a plain path such as {uri!r}. Use a database, such as sqlite:///mlflow.db, "
            "or a server, such as http://localhost:5000."
        )
    return uri


def choose_uri(given: str | None, used_before: str | None = None) -> str:
    """The one given, else the one set in MLflow, else the one that this search used before, else one here."""
    mlflow = sys.modules.get("mlflow")
    set_in_code = mlflow.get_tracking_uri() if mlflow and mlflow.is_tracking_uri_set() else None
    if chosen := given or set_in_code or os.environ.get("MLFLOW_TRACKING_URI"):
        return check_uri(chosen)
    if used_before and HIDDEN in used_before:
        raise UsageError(f"This search logs to {used_before}. Credentials are not stored, so give tracking_uri again.")
    path = sqlite_path(used_before or "")
    if used_before and (path is None or os.path.exists(path)):
        return used_before
    return check_uri(f"{_SQLITE}mlflow.db")


def read_link(folder: Location, search_id: str) -> dict[str, Any]:
    try:
        link = (folder / LINK).read_json()
    except (FileNotFoundError, ValueError):
        return {}
    return link if link.get("search") == search_id else {}
