"""The arguments of the `thinwire` command."""

import argparse
import contextlib
import math
from pathlib import Path
from typing import Any

import thinwire


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"should be a whole number from 1, not {text!r}")
    return int(text)


def _score(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"should be a number above 0, such as 0.9, not {text!r}")


def make_parser() -> argparse.ArgumentParser:
    """Return the parser. Its `command` is the name of the one that was given."""
    parser = argparse.ArgumentParser("thinwire", description="Federated learning over thin links.")
    parser.add_argument("--version", action="version", version=thinwire.__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    common = argparse.ArgumentParser(add_help=False)
    common.add_argument("file", nargs="?", type=Path, metavar="FILE.toml", help="settings")
    common.add_argument(
        "--nodes", type=_positive, metavar="N", help="default: as many as there are shards, or 10"
    )
    common.add_argument(
        "-c",
        dest="overrides",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="one setting, which overrides the file; for example -c 'uplink=uniform(bits=8)'",
    )

    run = commands.add_parser("run", parents=[common], help="train, in simulation or on devices")
    run.add_argument("--out", metavar="DIR", help="the run folder; default: a new one in runs/")
    run.add_argument(
        "--workers", type=_positive, metavar="N", help="default: what the cores and memory allow"
    )
    run.add_argument("--resume", type=Path, metavar="DIR", help="go on with the run in a folder")
    run.add_argument("--federation", metavar="DIR", help="run on the devices of this federation")
    run.add_argument(
        "--send-code", action="store_true", help="devices run this thinwire, not their own"
    )

    partition = commands.add_parser(
        "partition", parents=[common], help="write index shards, and show their label counts"
    )
    partition.add_argument("--out", metavar="DIR", required=True, help="a new or empty folder")

    export = commands.add_parser("export", help="write a run's results for other programs")
    export.add_argument("run", type=Path, metavar="DIR", help="a run folder, or a device's")
    export.add_argument("--name", help="which of a device's models")
    export.add_argument("--format", choices=["mat", "eval-text", "tflite"], required=True)
    export.add_argument("--out", type=Path, metavar="DIR", required=True)
    _add_predict(commands)
    _add_studies(commands)
    for name in ("run", "sweep"):
        commands.choices[name].add_argument(
            "--engine",
            choices=["local", "flower"],
            type=str.lower,
            help="default: local on one machine; flower is Flower's simulation on Ray",
        )
    _add_deployment(commands, common)
    commands.add_parser("settings", help="list every setting")
    return parser


def _add_predict(commands: Any) -> None:
    predict = commands.add_parser("predict", help="write a model's answers for a log, as CSV")
    predict.add_argument(
        "source", type=Path, metavar="SOURCE", help="a run, a device's folder or an export"
    )
    predict.add_argument("data", type=Path, metavar="DATA", help="a table, or an .npy or .npz file")
    predict.add_argument("--name", help="which of a device's models")
    predict.add_argument(
        "--last",
        type=lambda text: text if text == "all" else _positive(text),
        metavar="N",
        help="answer the newest N rows, or all; the default for a log is 10000",
    )
    predict.add_argument("--node", type=int, metavar="N", help="answer as this node of a run")
    predict.add_argument("--out", type=Path, metavar="FILE", help="default: the standard output")


def _add_studies(commands: Any) -> None:
    summary = argparse.ArgumentParser(add_help=False)
    summary.add_argument(
        "--target",
        type=_score,
        metavar="SCORE",
        help="show what it took to reach this accuracy or macro F1 (0 to 1), or this MAE",
    )
    summary.add_argument(
        "--last", type=_positive, metavar="N", help="take the mean of a run's last N scores"
    )
    summary.add_argument(
        "--error", choices=["sd", "sem", "ci95"], default="sd", help="the error bars over seeds"
    )

    sweep = commands.add_parser("sweep", parents=[summary], help="make many runs")
    sweep.add_argument("file", type=Path, metavar="FILE.toml")
    sweep.add_argument("--out", type=Path, metavar="DIR", required=True, help="the runs' folder")
    sweep.add_argument(
        "-c",
        dest="overrides",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="a setting of the base",
    )
    sweep.add_argument("--seeds", type=int, nargs="+", metavar="N", help="instead of the file's")
    sweep.add_argument("--extends", type=Path, metavar="FILE.toml", help="instead of the file's")
    sweep.add_argument("--workers", type=_positive, metavar="N")
    sweep.add_argument("--check", action="store_true", help="only check the runs")

    table = commands.add_parser("table", parents=[summary], help="compare runs in a table")
    table.add_argument("--out", type=Path, metavar="FILE", help="write .csv, .tex or .md")
    report = commands.add_parser("report", parents=[summary], help="compare runs in a web page")
    report.add_argument("--out", type=Path, metavar="FILE.html", required=True)
    report.add_argument(
        "--figures", type=Path, metavar="DIR", help="also write them as PDF and PNG"
    )
    for command in (table, report):
        command.add_argument(
            "runs", type=Path, nargs="+", metavar="DIR", help="run folders, or folders of them"
        )


def _add_deployment(commands: Any, common: argparse.ArgumentParser) -> None:
    federate = commands.add_parser(
        "federate", parents=[common], help="write the folders of a server and its devices"
    )
    federate.add_argument(
        "--out", metavar="DIR", required=True, help="a new or empty folder, or the one to change"
    )
    action = federate.add_mutually_exclusive_group(required=True)
    action.add_argument("--server", metavar="HOST[:PORT]", help="as the devices reach it")
    action.add_argument("--add", metavar="HOST[:PORT]", help="write one more device's folder")
    action.add_argument("--remove", type=int, metavar="N", help="shut device N out")
    federate.add_argument(
        "--devices", metavar="HOST[:PORT],...", default="", help="for direct links, in shard order"
    )
    federate.add_argument(
        "--own-data", action="store_true", help="devices bring their data; dataset is for testing"
    )
    federate.add_argument(
        "--accept-code", action="store_true", help="devices run code that the server sends"
    )
    federate.add_argument("--insecure", action="store_true", help="no TLS and no authentication")

    server = commands.add_parser("server", help="start a federation's server")
    server.add_argument("folder", type=Path, metavar="DIR", help="the server's folder")

    status = commands.add_parser(
        "status", help="show a federation's devices, their models and bytes"
    )
    models = commands.add_parser("models", help="list the versions of a federation's models")
    rollback = commands.add_parser("rollback", help="have the devices use an earlier version")
    rollback.add_argument("--name", help="which model")
    rollback.add_argument(
        "--to", metavar="RUN", help="its run folder or number; default: the one before"
    )
    for command in (status, models, rollback):
        command.add_argument("folder", type=Path, metavar="DIR", help="the federation's folder")
    for command in (status, models):
        command.add_argument("--json", action="store_true", help="print a JSON list")

    device = commands.add_parser("device", help="check and start one of its devices")
    device.add_argument("folder", type=Path, metavar="DIR", help="the device's folder")
    device.add_argument("--data", metavar="PATH", default="", help="the device's own data")
    device.add_argument("--check", action="store_true", help="only check")
