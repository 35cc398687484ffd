"""Keeps credentials out of everything that is stored or shown."""

import os
import re

HIDDEN = "***"
_IN_URIS = re.compile(r"(?<=://)[^/\s]*(?=@)|(?<=[?&]password=)[^&\s]+|(?<=[?&]token=)[^&\s]+", re.IGNORECASE)
_PASSWORD = re.compile(r"://[^/\s:]*:[^/\s]+@|[?&](password|token)=", re.IGNORECASE)
_VARIABLES = (
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "MLFLOW_TRACKING_PASSWORD",
    "MLFLOW_TRACKING_TOKEN",
    "DATABRICKS_TOKEN",
)


def _known() -> list[str]:
    """A short value, such as a test server's `test`, would blot out ordinary words."""
    return [value for name in _VARIABLES if len(value := os.environ.get(name, "")) >= 8]


def without_secrets(text: str) -> str:
    """The text, with the credentials in URIs and those from the environment hidden."""
    for value in _known():
        text = text.replace(value, HIDDEN)
    return _IN_URIS.sub(HIDDEN, text) if "://" in text else text


def holds_secret(text: str) -> bool:
    """Whether the text has a password in a URI, or a credential from the environment."""
    return bool(_PASSWORD.search(text)) or any(value in text for value in _known())
