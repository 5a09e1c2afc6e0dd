"""The functions that train: `run`, `resume` and `sweep`.

They start the local engine before they import the rest of thinwire, so that TensorFlow loads in
the background meanwhile.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from simulations.engines.fork_server import ForkServer

if TYPE_CHECKING:
    from fl_app.config import Config
    from simulations.analysis import Runs
    from thinwire.inputs import Inputs
    from thinwire.results import Run

PathLike = str | os.PathLike[str]


def run(
    file: PathLike | None = None,
    /,
    *,
    out: PathLike | None = None,
    nodes: int | None = None,
    workers: int | None = None,
    on_round: Callable[[dict[str, Any]], object] | None = None,
    progress: bool = True,
    send_code: bool = False,
    **settings: Any,
) -> Run:
    """Train a model by federated learning, and return the run.

    Args:
        file: A TOML file of settings, which the keywords override.
        out: The run folder; by default, a new one under `runs/`.
        nodes: How many nodes there are; by default 10, or as many as there are shards.
        workers: The processes that simulate them; by default, what the cores and memory allow.
        on_round: Gets each round's row of `rounds.csv` as a dict. Returning True ends the run.
        progress: Whether to show a progress bar, and a summary at the end.
        send_code: Whether a federation's devices run this thinwire, and not their own.
        **settings: Any of `thinwire settings`, with underscores. `dataset` is a name, a path,
            a DataFrame, or arrays: `(x, y)` or `(x_train, y_train, x_test, y_test)`. `model` is a
            name, a path, a Keras model, or a function of `(input_shape, num_classes)`.

    Raises:
        ThinwireError: With the cause, if an input cannot be used or the run fails.

    >>> import thinwire
    >>> run = thinwire.run(dataset="digits", nodes=2, num_server_rounds=2, progress=False)
    >>> run.rounds["round"].tolist(), bool(run.rounds.accuracy.iloc[-1] > 0.7)
    ([0, 1, 2], True)
    """
    inputs = _inputs(settings, plain=file is None)
    from simulations.settings import gather

    values = inputs.settings(settings | {"output_dir": out or settings.get("output_dir")})
    config, nodes = gather(
        None if file is None else Path(file).expanduser(), values, inputs.count("nodes", nodes)
    )
    return _launch(config, nodes, inputs, workers, on_round, progress, send_code)


def resume(
    folder: PathLike | Run,
    /,
    *,
    workers: int | None = None,
    on_round: Callable[[dict[str, Any]], object] | None = None,
    progress: bool = True,
    send_code: bool = False,
    **settings: Any,
) -> Run:
    """Go on with a run that was interrupted, or make a finished one longer, and return it.

    A simulated run ends as if it had never stopped. The arguments are those of `run`, but only
    the settings that may change on resume are accepted, such as `num_server_rounds`. A model
    that was given as a function, or that has layers of your own, must be passed again.

    Raises:
        ThinwireError: If the run cannot be resumed. No file of it has changed then.
    """
    inputs = _inputs(settings, plain=False)
    from simulations.settings import gather_resumed

    path = Path(os.fspath(folder)).expanduser().absolute()
    config, nodes = gather_resumed(path, inputs.settings_to_resume(path, settings))
    return _launch(config, nodes, inputs, workers, on_round, progress, send_code)


def sweep(
    file: PathLike | Mapping[str, Any] | None = None,
    /,
    *,
    out: PathLike,
    grid: Mapping[str, Sequence[Any]] | None = None,
    variants: Sequence[Mapping[str, Any]] | None = None,
    seeds: Sequence[int] | None = None,
    extends: PathLike | None = None,
    workers: int | None = None,
    check: bool = False,
    progress: bool = True,
    **settings: Any,
) -> Runs | None:
    """Make each variant, with each combination of the grid and each seed, and return the runs.

    Calling it again skips the finished runs, and resumes the others. A run that fails does not
    stop the rest, and is listed in the result's `left_out`.

    Args:
        file: A sweep file, or a dict like one. The keywords override it.
        out: The folder in which each run gets a folder of its own.
        grid: A list of values for each of some settings, or for `nodes`.
        variants: Settings that go together, each with a `name`.
        seeds: By default only seed 0.
        extends: A file of settings that lie under those of the sweep.
        check: Only check the runs, and return None.
        **settings: The settings of all runs, and `nodes`, as for `run`.

    Raises:
        ThinwireError: Before the first run starts, naming every run that cannot be made.

    >>> import thinwire
    >>> thinwire.sweep(grid={"uplink": ["none", "sign"]}, seeds=[0, 1], out="runs", check=True)
    The sweep has 4 runs.
    """
    inputs = _inputs(settings, plain=file is None and not check)
    from simulations import analysis, sweep

    planned = inputs.sweep(file, extends, {"grid": grid, "variants": variants, "seeds": seeds})
    folders = sweep.run(
        planned,
        Path(out),
        inputs.settings(settings),
        workers=inputs.count("workers", workers),
        only_check=check,
        quiet=not progress,
        models=inputs.models,
    )
    return None if check else analysis.load(*folders)


def _inputs(settings: Mapping[str, Any], *, plain: bool) -> Inputs:
    """`plain` says that no file has further settings, which might choose another engine."""
    given = {key.replace("-", "_"): value for key, value in settings.items()}
    if plain and not given.get("ray_address") and given.get("engine") != "flower":
        ForkServer.shared()
    from thinwire.inputs import Inputs

    return Inputs()


def _launch(
    config: Config,
    nodes: int,
    inputs: Inputs,
    workers: int | None,
    on_round: Callable[[dict[str, Any]], object] | None,
    progress: bool,
    send_code: bool,
) -> Run:
    from simulations.engines import launcher
    from simulations.progress import RunProgress
    from thinwire.results import Run
    from thinwire.summary import print_summary
    from thinwire_link.common import notation
    from thinwire_link.common.errors import FederationError, InputError

    if workers and config.is_remote:
        raise InputError("workers: it is for a simulation on this machine alone")
    if on_round is not None and not callable(on_round):
        raise InputError(f"on_round: should be a function, not a {type(on_round).__name__}")
    shown = RunProgress(config.num_server_rounds, quiet=not progress)
    try:
        with shown:
            folder = launcher.launch(
                config,
                nodes,
                workers=inputs.count("workers", workers),
                send_code=send_code,
                watch=shown,
                on_absence=shown.awaiting,
                on_round=on_round,
                models=inputs.models,
            )
    except KeyboardInterrupt:
        if progress and shown.folder:
            print_summary(shown.folder)
        raise
    if progress:
        print_summary(folder)
    if (info := folder.info())["status"] == "failed":
        raise FederationError(f"the run failed: {info['error']}")
    if given := inputs.models.get(config.model):
        return Run(folder.path, dict(given.custom_objects), given.build)
    is_function = notation.names_a_module(config.model)
    return Run(folder.path, network=config.model if is_function else None)
