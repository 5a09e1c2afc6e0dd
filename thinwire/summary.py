"""The summary that is printed at the end of a run."""

import math
import shlex
from collections import Counter
from statistics import fmean
from typing import Any

from rich.filesize import decimal

from clients.models.choice import PYTHON_PREFIX
from clients.privacy import parse as parse_privacy
from fl_app import run_folder
from fl_app.config import Config
from fl_app.config.definitions import LINKS
from fl_app.run_folder import RunFolder
from fl_app.server.stopping import Stop
from simulations.progress import Rows, last_scored, plain_console, shown_score, total
from thinwire_link.codecs.catalog import parse_built_in
from thinwire_link.codecs.lowrank.budget import Auto, Budget
from thinwire_link.common.errors import one_line
from thinwire_link.common.reports import needed_bytes

_SCORES = {"accuracy": "Accuracy", "macro_f1": "Macro F1", "mae": "Mean error", "rmse": "RMS error"}
_USES = {
    "baseline": "the baseline",
    "previous": "the model before",
    "shared": "the shared model",
    "personal": "a personal model",
}
_SHOWN_DEVICES = 10
_ROUNDING = 1e-5
_NEARLY = 0.8
_SIMULATED = ("simulated_seconds", "joules")


def print_summary(folder: RunFolder) -> None:
    """Print how a run ended, its figures and its folder. The caller reports a failure's cause."""
    info, rows, console = folder.info(), folder.rows("rounds"), plain_console()
    rounds = max(len(rows) - 1, 0)
    if info["status"] == "failed":
        lines = {"Log": str(folder.path / run_folder.LOG)}
    else:
        if verdict := _below_baseline(info, rows):
            console.print(verdict)
        console.print(f"{info['status'].capitalize()} after {rounds} round{'s' * (rounds != 1)}.")
        nodes = folder.rows("nodes")
        lines = (
            (_figures(info, rows) | _staleness(nodes) | _faults(nodes) | _lost(nodes))
            if rows
            else {}
        )
        lines |= _devices(info, folder.rows("devices"))
    if warnings := info.get("warnings"):
        lines["Warning"] = one_line("; ".join(warnings))
    if rounds and (info["status"] != "finished" or info.get("stopped_by") == Stop.ON_ROUND):
        command, path = f"thinwire run --resume {shlex.quote(str(folder.path))}", str(folder.path)
        from_python = info["config"].get("model", "").startswith(PYTHON_PREFIX)
        lines["To go on"] = f"thinwire.resume({path!r}, model=...)" if from_python else command
    for label, text in {**lines, "Run folder": str(folder.path)}.items():
        console.print(f"{label + ':':<14}{text}")


def _saved_scores(info: dict[str, Any], rows: Rows) -> dict[str, str]:
    """Return the test scores of `model.keras`, or the mean of the nodes' own models."""
    if "score" in info and "model_node" not in info:
        return {key: str(value) for key, value in info["score"].items() if value is not None}
    return last_scored(rows) or {}


def _shown(scores: dict[str, Any], baseline: dict[str, Any]) -> str:
    key = baseline["compared_by"]
    value = math.nan if scores.get(key) is None else float(scores[key])
    return f"loss {value:.4g}" if key == "loss" else shown_score(key, str(value), 2)


def _below_baseline(info: dict[str, Any], rows: Rows) -> str:
    """Return the sentence that says so if the model does not beat its baseline."""
    baseline = info.get("baseline", {})
    key = baseline.get("compared_by")
    scores = _saved_scores(info, rows)
    if baseline.get(key) is None or not scores.get(key):
        return ""
    gain = float(scores[key]) - baseline[key]
    gain = gain if key in ("accuracy", "macro_f1") else -gain
    if gain > _ROUNDING * abs(baseline[key]):
        return ""
    verdict = "worse than" if gain < -_ROUNDING * abs(baseline[key]) else "no better than"
    figures = f"{_shown(scores, baseline)} against {_shown(baseline, baseline)}"
    return f"The model is {verdict} its baseline, the {baseline['name']}: {figures}."


def _figures(info: dict[str, Any], rows: Rows) -> dict[str, str]:
    lines: dict[str, str] = {}
    if scored := _saved_scores(info, rows):
        lines |= _scores(info, scored)
    if baseline := info.get("baseline"):
        lines["Baseline"] = f"{_shown(baseline, baseline)}, by the {baseline['name']}"
    if (saved := info.get("model_round", len(rows))) < len(rows) - 1 and "score" in info:
        lines["Model"] = f"that of round {saved}, as training got worse after it"
    lines |= _bytes(info, rows) | _held_back(info, rows)
    lines |= _privacy(info, rows[-1])
    if rows[0].get("simulated_seconds"):
        seconds, joules = (sum(float(row[key]) for row in rows) for key in _SIMULATED)
        lines["Simulated"] = f"{seconds:,.1f} s and {joules:,.0f} J"
    if (target := info.get("target")) and target["reached"]:
        cost = f"{target['rounds']} rounds and {decimal(target['bytes'])}"
        lines["Target"] = f"reached on validation data in {cost}"
    elif target:
        lines["Target"] = "not reached"
    if info.get("stopped_by") == "patience":
        lines["Patience"] = "ran out: the validation score had stopped improving"
    return lines


def _bytes(info: dict[str, Any], rows: Rows) -> dict[str, str]:
    """Return the lines on bytes. On devices, the first is what their owner pays for."""
    up = total(rows, "bytes_up")
    down = total(rows, "bytes_down")
    peer = total(rows, "bytes_peer")
    sent = up + down + peer
    plain = total(rows, "bytes_uncompressed")
    ways = "between neighbours" if peer else f"({decimal(up)} up, {decimal(down)} down)"
    lines = {"Bytes sent": f"{decimal(sent)} {ways}"}
    carried = sum(int(row.get("link_bytes") or 0) for row in rows)
    carried += info.get("handover_bytes") or 0
    if carried:
        lines = {"On the link": f"{decimal(carried)}, all that the sockets carried"}
        lines["Payload"] = f"{decimal(sent)} of that {ways}"
    paid = carried or sent
    if paid < plain:
        ratio = f"{plain / paid:.2f}× fewer than the {decimal(plain)} of the same run uncompressed"
        lines["Bytes saved"] = f"{decimal(plain - paid)}: {ratio}"
    elif sent >= plain and Config(strategy=info["config"]["strategy"]).uses_codecs:
        lines["Bytes saved"] = "none; try compression=auto"
    return lines


def _held_back(info: dict[str, Any], rows: Rows) -> dict[str, str]:
    """Return which limit on bytes has held learning back in the last rounds, and what to change."""
    coded = [row for row in rows if row.get("budget_bytes")]
    needed = needed_bytes([int(row["needed_bytes"] or 0) for row in coded])
    if not needed:
        return {}
    budget = int(coded[-1]["budget_bytes"])
    texts = [info["config"][key] for key in LINKS]
    codecs = [parse_built_in(text) for text in texts if text.startswith(("auto", "budget"))]
    caps = [codec.max_bytes for codec in codecs if isinstance(codec, Auto) and codec.max_bytes]
    cause = "a device's monthly-megabytes or its own uplink; raise that, or run fewer rounds"
    if any(isinstance(codec, Budget) for codec in codecs):
        cause = "the fixed budget; use compression=auto, or run more rounds"
    elif caps and (budget > _NEARLY * min(caps) or not info["config"].get("federation")):
        cause = "max_bytes; raise it, or run more rounds"
    sizes = f"Messages had {decimal(budget)}, and needed about {decimal(needed)}."
    return {"Held back": f"by {cause}. {sizes}"}


def _privacy(info: dict[str, Any], last: dict[str, str]) -> dict[str, str]:
    lines, config = {}, info["config"]
    if wanted := parse_privacy(config.get("privacy", "none")):
        epsilon = float(last.get("simulated_epsilon") or last["epsilon"])
        spent = f"ε={epsilon:.3g} at δ={wanted.delta:g}"
        if cause := info["privacy"]["simulated"]:
            lines["Privacy"] = f"none, since {cause}; the simulated {spent}"
        else:
            lines["Privacy"] = f"{spent} for each {info['privacy']['unit']} of the worst node"
            held = info["data"]["validation"]
            public = f"the test and {held} validation samples" if held else "the test samples"
            lines["Not private"] = public
    if info.get("stopped_by") == Stop.PRIVACY:
        lines["Budget"] = "spent, so the run ended early; dp-sgd(rounds=N) plans for more rounds"
    if config.get("secure-aggregation"):
        lines["Secure sums"] = "the bytes include their keys and shares"
    return lines


def _scores(info: dict[str, Any], row: dict[str, str]) -> dict[str, str]:
    """Return a line for each test score that the run's task has."""
    lines = {label: shown_score(k, row[k], 2) for k, label in _SCORES.items() if row.get(k)}
    samples = f" on {info['data']['test']} test samples"
    for name in (name for name in ("worst_accuracy", "worst_mae") if row.get(name)):
        # Devices may each have test samples of their own.
        samples = "" if info["config"].get("federation") else samples
        samples += f", as the mean of the nodes; the worst has {shown_score(name, row[name], 2)}"
    return {label: text + samples * (not n) for n, (label, text) in enumerate(lines.items())}


def _devices(info: dict[str, Any], rows: Rows) -> dict[str, str]:
    """Return the version that the run has made, and what each node uses now."""
    lines = {}
    if version := info.get("version"):
        lines["Version"] = f"{version['number']} of {version['name']}"
    if rows:
        counts = Counter(row["uses"] for row in rows)
        lines["In use"] = ", ".join(
            f"{_USES[uses]} on {n} of {len(rows)} nodes" for uses, n in counts.items()
        )
    key = info.get("baseline", {}).get("compared_by", "loss")
    for row in rows[:_SHOWN_DEVICES]:
        scores = {
            name: _shown({key: row[name]}, {"compared_by": key}) for name in _USES if row[name]
        }
        parts = [
            f"{name} {score}{' (in use)' if name == row['uses'] else ''}"
            for name, score in scores.items()
        ]
        lines[f"  node {row['node']}"] = ", ".join(parts) or "it has no held-out samples"
    if len(rows) > _SHOWN_DEVICES:
        lines["  the others"] = "see devices.csv"
    if troubles := info.get("troubles"):
        lines["Sat out"] = one_line("; ".join(f"{who}: {cause}" for who, cause in troubles.items()))
    return lines


def _faults(nodes: Rows) -> dict[str, str]:
    faulty = (
        row for row in nodes if row["reason"] or row["status"] in ("dropped", "stale", "offline")
    )
    unused = [row for row in faulty if row["status"] != "trained"]
    if not unused:
        return {}
    counts = Counter(row["status"] for row in unused)
    text = ", ".join(f"{count} {status}" for status, count in counts.items())
    if last := next((row for row in reversed(unused) if row["reason"]), None):
        text += f"; last, node {last['node']} in round {last['round']}: {last['reason']}"
    return {"Left out": text}


def _lost(nodes: Rows) -> dict[str, str]:
    lost = [
        f"node {row['node']} in round {row['round']}"
        for row in nodes
        if row.get("lost_state") == "1"
    ]
    return {"Lost state": one_line(", ".join(lost), 200)} if lost else {}


def _staleness(nodes: Rows) -> dict[str, str]:
    used = [int(row["staleness"]) for row in nodes if row["status"] == "trained"]
    return {"Staleness": f"mean {fmean(used):.1f}, at most {max(used)}"} if any(used) else {}
