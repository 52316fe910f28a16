"""The report as HTML, as Markdown and as a LaTeX table."""

import base64
import mimetypes
import re
from pathlib import Path
from typing import Any

import jinja2

from jostle.engine.files import write_atomically
from jostle.engine.report import content, gallery, plots
from jostle.engine.results.result import Result

HTML, MARKDOWN, LATEX = "report.html", "report.md", "report.tex"
_IMAGES = "report_images"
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


def write(result: Result, folder: Path, pages: tuple[str, ...] = (HTML, MARKDOWN, LATEX)) -> None:
    """Writes pages into a folder. The HTML page holds its images, and the Markdown one links to them."""
    exhibits = gallery.exhibits(result)
    images = {
        "eps.svg": plots.encode(plots.accuracy_by_eps(result), "svg"),
        "passes.svg": plots.encode(plots.accuracy_by_passes(result), "svg"),
    }
    for number, exhibit in enumerate(exhibits):
        images |= {f"{number}-{kind}.png": image for kind, image in exhibit.images.items()}

    def embedded(name: str) -> str:
        return (
            f"data:{mimetypes.types_map[Path(name).suffix]};base64,{base64.b64encode(images[name]).decode()}"
        )

    folder.mkdir(parents=True, exist_ok=True)
    if MARKDOWN in pages:
        (folder / _IMAGES).mkdir(exist_ok=True)
        for name, image in images.items():
            write_atomically(folder / _IMAGES / name, image)
    for page in pages:
        text = _environment(page).get_template(f"{page}.jinja")
        values = {"result": result, "content": content, "exhibits": exhibits, "images": _IMAGES}
        write_atomically(folder / page, text.render(embedded=embedded, **values).encode(errors="replace"))


def refresh(result: Result, folder: Path) -> None:
    """Writes the HTML page of a new result, and replaces any other page that tells of an earlier one."""
    pages = (HTML, *(page for page in (MARKDOWN, LATEX) if (folder / page).exists()))
    # Drawing takes seconds and may be cut short, and no page is better than one with the old figures.
    for page in pages:
        (folder / page).unlink(missing_ok=True)
    write(result, folder, pages)


def _environment(page: str) -> jinja2.Environment:
    """Every value that a template prints is escaped for its format."""
    options: dict[str, dict[str, Any]] = {
        HTML: {"autoescape": True},
        MARKDOWN: {"finalize": _markdown},
        LATEX: {"finalize": _latex, "variable_start_string": "((", "variable_end_string": "))"},
    }
    return jinja2.Environment(
        loader=jinja2.PackageLoader("jostle.engine.report"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        **options[page],
    )


def _markdown(value: object) -> str:
    if hasattr(value, "__html__"):
        return str(value)
    text = re.sub(r"[\\`*_\[\]|#$~]|:(?=//)", r"\\\g<0>", " ".join(str(value).split()))
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def _latex(value: object) -> str:
    return " ".join(str(value).split()).translate(_LATEX_ESCAPES)
