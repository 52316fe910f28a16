"""Fills in templates. Every value that one prints is escaped for its format."""

import base64
import mimetypes
import re
from pathlib import Path
from typing import Any

_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"[": "{[}", "]": "{]}", "*": "{*}", "`": "\\`{}", '"': "''"}
    | {
        character: f"\\text{name}{{}}"
        for character, name in zip(
            "\\~^<>|", ("backslash", "asciitilde", "asciicircum", "less", "greater", "bar"), strict=True
        )
    }
)


def render(page: str, **values: Any) -> bytes:
    """Renders the template of a page, such as "report.html"."""
    import jinja2

    options: dict[str, dict[str, Any]] = {
        ".html": {"autoescape": True},
        ".md": {"finalize": _markdown},
        ".tex": {"finalize": _latex, "variable_start_string": "((", "variable_end_string": "))"},
    }
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("jostle.engine.report"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        **options[Path(page).suffix],
    )
    return environment.get_template(f"{page}.jinja").render(**values).encode(errors="replace")


def data_url(name: str, image: bytes) -> str:
    return f"data:{mimetypes.types_map[Path(name).suffix]};base64,{base64.b64encode(image).decode()}"


def _markdown(value: object) -> str:
    if hasattr(value, "__html__"):
        return str(value)
    text = re.sub(r"[\\`*_\[\]|#$~]|:(?=//)", r"\\\g<0>", " ".join(str(value).split()))
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def _latex(value: object) -> str:
    return " ".join(str(value).split()).translate(_LATEX_ESCAPES)
