"""Where a search came from: its versions, its git commit and its config."""

from __future__ import annotations

import subprocess
from contextlib import suppress
from contextvars import ContextVar

from sparkml.redaction import without_secrets
from sparkml.version import __version__

config_text: ContextVar[str | None] = ContextVar("config_text", default=None)


def describe() -> dict[str, str]:
    """Where a search comes from: sparkml's version and, where there are any, the git commit and the config."""
    found = {"sparkml": __version__}
    with suppress(OSError, subprocess.SubprocessError):
        asked = subprocess.run(["git", "rev-parse", "HEAD"], capture_output=True, text=True, check=True, timeout=5)
        found["commit"] = asked.stdout.strip()
    if text := config_text.get():
        found["config"] = without_secrets(text)
    return found
