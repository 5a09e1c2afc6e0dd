"""`thinwire predict`: a model's answers for a file, as CSV."""

import sys
import warnings
from pathlib import Path
from typing import Any, Literal

import numpy as np

from fl_app import atomic
from fl_app.run_folder import cell
from thinwire.deployed import Model
from thinwire.loading import load
from thinwire_link.common.errors import InputError, describe


def write(
    source: Path,
    data: Path,
    out: Path | None,
    *,
    name: str | None,
    last: int | Literal["all"] | None,
    node: int | None,
) -> None:
    """Write the answers to a file, or else print them. Notes go to the standard error."""
    if out and out.resolve() == data.resolve():
        raise InputError(f"--out: {out} is the data, and is not overwritten")
    model = load(source, name=name)
    with warnings.catch_warnings(record=True) as notes:
        warnings.simplefilter("always", UserWarning)
        samples = _arrays(data) if data.suffix.lower() in (".npy", ".npz") else data
        if isinstance(model, Model):
            answers = model.predict(samples, last=last, node=node)
        else:
            answers = model.predictor(node).newest(samples, last, node)
    for note in notes:
        if note.category is UserWarning:
            print(f"thinwire: {note.message}", file=sys.stderr)
    for column in answers.select_dtypes(["object", "string"]):
        answers[column] = answers[column].map(cell)
    text = answers.rename(columns=cell).to_csv(index=False, lineterminator="\n")
    if not out or (out.exists() and not out.is_file()):
        out.write_text(text, "utf-8") if out else sys.stdout.write(text)
        return
    with atomic.replacing(out) as draft:
        draft.write_text(text, "utf-8")


def _arrays(path: Path) -> Any:
    """Return the array of an .npy file, or `x` or `x_test` of an .npz file."""
    try:
        found = np.load(path, allow_pickle=False)
        return found if isinstance(found, np.ndarray) else found["x" if "x" in found else "x_test"]
    except (OSError, ValueError, KeyError, EOFError) as error:
        raise InputError(
            f"{path} should hold an array of samples, named x: {describe(error)}"
        ) from None
