"""Writes the report of a saved run as HTML, as Markdown and as a LaTeX table, and can export its
adversarial examples. The argument is the run's folder.

Only --png needs the model. A run made with your own threat or criterion class also needs
--model=file.py:function, where that file defines or imports the class.

Example:
    jostle report run --npz=adversarial.npz
"""

from absl import flags

from jostle.engine.core.files import require_new
from jostle.engine.report import export, pages
from jostle.experiments import loading
from jostle.experiments.flags.base import Flag, local_path
from jostle.experiments.flags.data import SAVED_MODEL_FLAG

FLAGS = [
    Flag("output", "out", str, None, "The folder to write the report in. By default, the run's own."),
    Flag("output", "npz", str, None, "Export the adversarial examples, as floats, to this new file."),
    Flag("output", "png", str, None, "Export the adversarial examples as images, to this new folder. Only "
         "those that still fool the model after rounding to 8 bits are written."),
    Flag("output", "eps", str, None, "The radius whose examples to export. By default, the largest."),
    SAVED_MODEL_FLAG,
]  # fmt: skip


def run(values: flags.FlagValues, run_folder: str) -> int:
    out, npz, png = (local_path(values, name) for name in ("out", "npz", "png"))
    location, result, given = loading.open_run(run_folder, values.model)
    folder = location.folder
    eps = result.eps[result.level(values.eps or result.eps[-1])]
    pages.require_room_for_all(result, out or folder)
    if npz:
        require_new(npz)
    if png:
        model = loading.model_of_run(result, folder, given)
        written, lost = export.export_png(result, eps, model, png)
        print(f"wrote {written:,} verified images to {values.png}; {lost:,} more failed after rounding")
    if npz:
        export.export_npz(result, eps, npz)
        print(f"wrote {values.npz}")
    pages.write(result, folder, out or folder)
    location.publish("report")
    print(*(f"wrote {values.out or run_folder}/{page}" for page in pages.PAGES), sep="\n")
    return 0
