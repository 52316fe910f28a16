"""The report as HTML, as Markdown and as a LaTeX table."""

from pathlib import Path

from jostle.engine.files import write_atomically
from jostle.engine.report import annexes, content, gallery, markup, plots
from jostle.engine.results.result import Result

HTML, MARKDOWN, LATEX = "report.html", "report.md", "report.tex"
_IMAGES = "report_images"


def write(result: Result, run: Path, folder: Path, pages: tuple[str, ...] = (HTML, MARKDOWN, LATEX)) -> None:
    """Writes pages about the result and the annexes in `run` into `folder`.

    The HTML page holds its images, and the Markdown one links to them.
    """
    exhibits = gallery.exhibits(result)
    images = {
        "eps.svg": plots.encode(plots.accuracy_by_eps(result), "svg"),
        "passes.svg": plots.encode(plots.accuracy_by_passes(result), "svg"),
    }
    for number, exhibit in enumerate(exhibits):
        images |= {f"{number}-{kind}.png": image for kind, image in exhibit.images.items()}
    folder.mkdir(parents=True, exist_ok=True)
    if MARKDOWN in pages:
        (folder / _IMAGES).mkdir(exist_ok=True)
        for name, image in images.items():
            write_atomically(folder / _IMAGES / name, image)
    values = {
        "title": f"Robustness of {result.settings['model']['name']}",
        "embedded": lambda name: markup.data_url(name, images[name]),
        "result": result,
        "content": content,
        "exhibits": exhibits,
        "images": _IMAGES,
        "annexes": (added := annexes.sections(result, run)),
        "captioned": [(each.table, " ".join([f"{each.heading}.", *each.lines])) for each in added],
    }
    for page in pages:
        write_atomically(folder / page, markup.render(page, **values))


def refresh(result: Result, folder: Path) -> None:
    """Writes the HTML page of a new result, and replaces any other page that tells of an earlier one."""
    pages = (HTML, *(page for page in (MARKDOWN, LATEX) if (folder / page).exists()))
    # Drawing takes seconds and may be cut short, and no page is better than one with the old figures.
    for page in pages:
        (folder / page).unlink(missing_ok=True)
    write(result, folder, folder, pages)
