"""The mmWave radar maps, in MATLAB files of version 5 or 7.3."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from clients.data.dataset import Source
from clients.data.scaling import Scaling
from thinwire_link.common.errors import InputError, describe

VARIABLES = ("mmwave_data_train", "label_train", "mmwave_data_test", "label_test")


def read_mmwave(paths: list[Path]) -> Source:
    """Read the four variables from one file, or from several that hold them between them."""
    from pymatreader import read_mat

    found: dict[str, NDArray] = {}
    for path in paths:
        try:
            variables = read_mat(path, variable_names=VARIABLES)
        except Exception as error:
            raise InputError(f"{path.name} is no whole MATLAB file: {describe(error)}") from error
        for name in sorted(variables.keys() & set(VARIABLES)):
            if name in found:
                raise InputError(f"{name} is in {path.name} and in another file; keep one")
            found[name] = np.asarray(variables[name])
    if missing := [name for name in VARIABLES if name not in found]:
        hint = "; if another file has them, give the folder that holds both" if found else ""
        raise InputError(f"the variables {', '.join(missing)} are missing{hint}")
    x_train, y_train, x_test, y_test = (found[name] for name in VARIABLES)
    return Source(
        _samples_first(x_train, y_train),
        y_train,
        _samples_first(x_test, y_test),
        y_test,
        scaling=Scaling(1 / 1000, rectify=True),
    )


def _samples_first(maps: NDArray, labels: NDArray) -> NDArray:
    """MATLAB users often stack maps along the last axis."""
    if maps.shape[:1] != labels.shape[:1] and maps.shape[-1:] == labels.shape[:1]:
        return np.moveaxis(maps, -1, 0)
    return maps
