"""Self-contained HTML pages. Every value is escaped, so users' text stays text."""

from __future__ import annotations

import base64
import io
from typing import Any

import jinja2
from PIL import Image


def render(template: str, **values: Any) -> bytes:
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("sparkml.reports"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    pages.filters["count"] = "{:,}".format
    return pages.get_template(template).render(values).encode()


def inline_image(image: Image.Image) -> str:
    """A `data:` address. Tiny images are kept exact, because the page enlarges them."""
    buffer, kind = io.BytesIO(), "png" if max(image.size) <= 48 else "jpeg"
    image.save(buffer, kind, **({"quality": 80} if kind == "jpeg" else {}))
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"
