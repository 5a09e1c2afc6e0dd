"""The `thinwire` command."""

import argparse
import os
import shlex
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from thinwire.cli.arguments import make_parser
from thinwire_link.common.errors import InputError, ThinwireError, describe, one_line

EXIT_FAILED = 1
EXIT_BAD_INPUT = 2
EXIT_INTERRUPTED = 130


@contextmanager
def _signals_interrupt() -> Iterator[None]:
    """Treat `kill` and a closed terminal, unless under `nohup`, as Ctrl-C."""
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    before = {number: signal.signal(number, signal.default_int_handler) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


# Each command imports what it needs, so that `--help` answers at once.
def _run(args: argparse.Namespace) -> int:
    from simulations import progress as display
    from simulations import settings
    from simulations.engines import launcher

    overrides = settings.parse_overrides(args.overrides)
    given = {"output-dir": args.out, "federation": args.federation}
    overrides |= {key: value for key, value in given.items() if value}
    if not args.resume:
        config, nodes = settings.gather(args.file, overrides, args.nodes)
    elif args.file or args.out or args.nodes:
        raise InputError("--resume takes the settings, the nodes and the folder of its run")
    else:
        config, nodes = settings.gather_resumed(args.resume.expanduser().absolute(), overrides)
    if args.workers and (config.federation or config.ray_address):
        raise InputError("--workers is for a simulation on this machine alone")
    opening = [f"Waiting for {nodes} devices"] if config.federation else []
    with _signals_interrupt(), display.progress(config.num_server_rounds, *opening) as show:
        folder = launcher.launch(
            config, nodes, workers=args.workers, watch=show, send_code=args.send_code
        )
    display.summarize(folder)
    return {"finished": 0, "interrupted": EXIT_INTERRUPTED}.get(
        folder.info()["status"], EXIT_FAILED
    )


def _partition(args: argparse.Namespace) -> int:
    from simulations import settings
    from thinwire.cli import partition

    config, nodes = settings.gather(args.file, settings.parse_overrides(args.overrides), args.nodes)
    partition.write_and_show(config, nodes, config.path(args.out))
    return 0


def _export(args: argparse.Namespace) -> int:
    from simulations.export import export

    files = export(args.run.expanduser(), args.format, args.out.expanduser())
    print(f"Wrote {len(files)} file{'s' * (len(files) != 1)} to {args.out}")
    return 0


def _federate(args: argparse.Namespace) -> int:
    from simulations import settings
    from thinwire.deployment import preparation

    devices = args.devices.replace(",", " ").split()
    overrides = settings.parse_overrides(args.overrides)
    config, nodes = settings.gather(args.file, overrides, args.nodes or len(devices) or None)
    layout = preparation.Layout.of(args.server, devices, nodes, secure=not args.insecure)
    preparation.write(config, layout, out := config.path(args.out), own_data=args.own_data)
    print(preparation.next_steps(layout, out, own_data=args.own_data))
    return 0


def _hush_flower() -> None:
    """Flower reads whether to call home as it is imported."""
    from simulations.engines.environment import QUIET

    os.environ.update(QUIET | dict(os.environ))


def _server(args: argparse.Namespace) -> int:
    _hush_flower()
    from thinwire.deployment.server import serve

    with _signals_interrupt(), suppress(KeyboardInterrupt):
        serve(args.folder.expanduser().absolute())
    return 0


def _device(args: argparse.Namespace) -> int:
    _hush_flower()
    from thinwire.deployment.device import start

    with _signals_interrupt(), suppress(KeyboardInterrupt):
        start(args.folder.expanduser().absolute(), args.data, only_check=args.check)
    return 0


def _summary_options(args: argparse.Namespace) -> dict[str, Any]:
    return {key: getattr(args, key) for key in ("target", "last", "error")}


def _sweep(args: argparse.Namespace) -> int:
    from simulations import settings, sweep
    from simulations.sweep_file import Sweep

    planned = Sweep.read(args.file, args.extends)
    overrides = settings.parse_overrides(args.overrides)
    if args.seeds:
        planned = Sweep.of({**dict(planned), "seeds": args.seeds})
    with _signals_interrupt():
        args.runs = sweep.run(
            planned, args.out, overrides, workers=args.workers, only_check=args.check
        )
    if args.check:
        return 0
    print()
    complete = _show_table(args)
    print(f"For figures: thinwire report {shlex.quote(str(args.out))} --out report.html")
    return 0 if complete else EXIT_FAILED


def _show_table(args: argparse.Namespace) -> bool:
    """Print the table and the runs that it leaves out. Say whether it has them all."""
    from simulations.analysis import load, summarize, tables

    runs = load(*args.runs)
    print(tables.as_text(summarize(runs, **_summary_options(args))))
    for run in runs.left_out.itertuples():
        print(one_line(f"{run.run}: {run.run_status}{': ' * bool(run.error)}{run.error}"))
    return bool(runs.left_out.empty)


def _table(args: argparse.Namespace) -> int:
    from simulations.analysis import load, summarize, write_table

    if args.out:
        write_table(summarize(load(*args.runs), **_summary_options(args)), args.out)
    _show_table(args)
    return 0


def _report(args: argparse.Namespace) -> int:
    from simulations import analysis, report

    runs = analysis.load(*args.runs)
    report.write(runs, args.out.expanduser(), figures=args.figures, **_summary_options(args))
    print(f"Wrote {args.out}")
    return 0


def _settings(_: argparse.Namespace) -> int:
    from thinwire.cli.settings_page import page

    print(page(), end="")
    return 0


_COMMANDS = {
    command.__name__.lstrip("_"): command
    for command in (
        _run,
        _partition,
        _export,
        _sweep,
        _table,
        _report,
        _federate,
        _server,
        _device,
        _settings,
    )
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit code."""
    args = make_parser().parse_args(argv)
    try:
        code: int = _COMMANDS[args.command](args)
    except KeyboardInterrupt:
        print("thinwire: interrupted", file=sys.stderr)
        return EXIT_INTERRUPTED
    except (ThinwireError, OSError) as error:
        print(f"thinwire: {describe(error)}", file=sys.stderr)
        return EXIT_BAD_INPUT if isinstance(error, InputError) else EXIT_FAILED
    return code
