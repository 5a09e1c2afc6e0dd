"""The `thinwire` command, a thin layer over the Python API."""

import argparse
import os
import shlex
import signal
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import thinwire
from simulations.engines.environment import QUIET
from thinwire.cli.arguments import make_parser

if TYPE_CHECKING:
    from simulations.analysis import Runs

EXIT_FAILED = 1
EXIT_BAD_INPUT = 2
EXIT_INTERRUPTED = 130
_FLAGS = (
    *("out", "workers", "on_round", "progress", "send_code"),
    *("grid", "variants", "seeds", "extends", "check"),
)
"""The arguments of the Python API that are no settings, so that `-c` cannot give them."""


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
    flags = {"federation": args.federation, "engine": args.engine}
    options = {key: value for key, value in flags.items() if value}
    options = (
        parse_overrides(args.overrides)
        | options
        | {"workers": args.workers, "send_code": args.send_code}
    )
    if args.resume and (args.file or args.out or args.nodes):
        raise thinwire.InputError(
            "--resume takes the settings, the nodes and the folder of its run"
        )
    with _signals_interrupt():
        if args.resume:
            run = thinwire.resume(args.resume, **options)
        else:
            options |= {"nodes": args.nodes} if args.nodes else {}
            run = thinwire.run(args.file, out=args.out, **options)
    return 0 if run.status == "finished" else EXIT_INTERRUPTED


def parse_overrides(pairs: Iterable[str]) -> dict[str, Any]:
    """Return the settings of `-c` as text, without any quotes. The config gives them types.

    >>> parse_overrides(["seed=1", "uplink = 'topk(k=6)'"])
    {'seed': '1', 'uplink': 'topk(k=6)'}
    """
    overrides: dict[str, Any] = {}
    for pair in pairs:
        key, equals, value = (part.strip() for part in pair.partition("="))
        if not (key and equals):
            raise thinwire.InputError(f"-c takes KEY=VALUE, not {pair!r}")
        if key in _FLAGS:
            raise thinwire.InputError(f"{key}: unknown key; --help lists the flags")
        quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
        overrides[key] = value[1:-1] if quoted else value
    if str(overrides.get("nodes")).isdecimal():
        overrides["nodes"] = int(overrides["nodes"])
    return overrides


def _partition(args: argparse.Namespace) -> int:
    from simulations import settings
    from thinwire.cli import partition

    config, nodes = settings.gather(args.file, parse_overrides(args.overrides), args.nodes)
    partition.write_and_show(config, nodes, config.path(args.out))
    return 0


def _export(args: argparse.Namespace) -> int:
    from simulations.export import export

    files = export(args.run.expanduser(), args.format, args.out.expanduser(), args.name)
    print(f"Wrote {len(files)} file{'s' * (len(files) != 1)} to {args.out}")
    return 0


def _federate(args: argparse.Namespace) -> int:
    if args.server is None:
        return _change_members(args)
    from simulations import settings
    from thinwire.federate import preparation

    devices = args.devices.replace(",", " ").split()
    overrides = parse_overrides(args.overrides)
    config, nodes = settings.gather(args.file, overrides, args.nodes or len(devices) or None)
    layout = preparation.Layout.of(args.server, devices, nodes, secure=not args.insecure)
    out = config.path(args.out)
    reason = preparation.write(
        config, layout, out, own_data=args.own_data, accept_code=args.accept_code
    )
    print(preparation.next_steps(layout, out, own_data=args.own_data, code_reason=reason))
    return 0


def _change_members(args: argparse.Namespace) -> int:
    from thinwire.federate import membership

    unused = [args.file, args.nodes, args.overrides, args.devices, args.insecure]
    if any(unused) or ((args.own_data or args.accept_code) and args.add is None):
        raise thinwire.InputError(
            "--add takes only --out, --own-data and --accept-code, and --remove only --out"
        )
    folder = Path(args.out).expanduser().absolute()
    if args.add is None:
        print(membership.remove(folder, args.remove))
    else:
        print(
            membership.add(folder, args.add, own_data=args.own_data, accept_code=args.accept_code)
        )
    return 0


def _status(args: argparse.Namespace) -> int:
    from thinwire.server.status import show

    print(show(args.folder.expanduser().absolute(), as_json=args.json))
    return 0


def _models(args: argparse.Namespace) -> int:
    from thinwire.server.models import show

    print(show(args.folder.expanduser().absolute(), as_json=args.json))
    return 0


def _rollback(args: argparse.Namespace) -> int:
    from thinwire.server.models import rollback

    print(rollback(args.folder.expanduser().absolute(), args.name, args.to))
    return 0


def _predict(args: argparse.Namespace) -> int:
    from thinwire.cli.predict import write

    paths = args.source.expanduser(), args.data.expanduser(), args.out and args.out.expanduser()
    write(*paths, name=args.name, last=args.last, node=args.node)
    return 0


def _server(args: argparse.Namespace) -> int:
    from thinwire.server.program import serve

    with _signals_interrupt(), suppress(KeyboardInterrupt):
        serve(args.folder.expanduser().absolute())
    return 0


def _device(args: argparse.Namespace) -> int:
    from thinwire.device.program import start

    with _signals_interrupt(), suppress(KeyboardInterrupt):
        start(args.folder.expanduser().absolute(), args.data, only_check=args.check)
    return 0


def _summary_options(args: argparse.Namespace) -> dict[str, Any]:
    return {key: getattr(args, key) for key in ("target", "last", "error")}


def _sweep(args: argparse.Namespace) -> int:
    options = {key: getattr(args, key) for key in ("out", "seeds", "extends", "workers", "check")}
    settings = parse_overrides(args.overrides) | ({"engine": args.engine} if args.engine else {})
    if args.target and args.target > 1:
        from simulations import sweep, sweep_file

        planned = sweep_file.Sweep.read(args.file.expanduser(), args.extends)
        sweep.check_target(planned, settings, args.target)
    with _signals_interrupt():
        runs = thinwire.sweep(args.file, **options, **settings)
    if runs is None:
        return 0
    print()
    _print_table(runs, args)
    print(f"For figures: thinwire report {shlex.quote(str(args.out))} --out report.html")
    return 0 if runs.left_out.empty else EXIT_FAILED


def _print_table(runs: "Runs", args: argparse.Namespace) -> None:
    """Print the table, and the runs that it leaves out."""
    from simulations.analysis import summarize, tables
    from thinwire_link.common.errors import one_line

    print(tables.as_text(summarize(runs, **_summary_options(args))))
    for run in runs.left_out.itertuples():
        print(one_line(f"{run.run}: {run.run_status}{': ' * bool(run.error)}{run.error}"))


def _table(args: argparse.Namespace) -> int:
    from simulations.analysis import load, summarize, write_table

    runs = load(*args.runs)
    if args.out:
        write_table(summarize(runs, **_summary_options(args)), args.out)
    _print_table(runs, args)
    return 0


def _report(args: argparse.Namespace) -> int:
    thinwire.report(*args.runs, out=args.out, figures=args.figures, **_summary_options(args))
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
        _status,
        _models,
        _rollback,
        _predict,
        _settings,
    )
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit code."""
    args = make_parser().parse_args(argv)
    # Flower reads whether to call home as it is imported. A download of a data set needs Keras.
    os.environ.update(QUIET | dict(os.environ) | {"KERAS_BACKEND": "tensorflow"})
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # Our own messages say why a link is down.
    os.environ.setdefault("GRPC_DNS_RESOLVER", "native")  # gRPC's own resolver knows no mDNS.
    try:
        code: int = _COMMANDS[args.command](args)
    except KeyboardInterrupt:
        print("thinwire: interrupted", file=sys.stderr)
        return EXIT_INTERRUPTED
    except (thinwire.ThinwireError, OSError) as error:
        cause = f"{type(error).__name__}: {error}" if isinstance(error, OSError) else error
        print(f"thinwire: {cause}", file=sys.stderr)
        return EXIT_BAD_INPUT if isinstance(error, thinwire.InputError) else EXIT_FAILED
    return code
