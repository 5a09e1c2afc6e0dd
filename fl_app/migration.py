"""Turns what earlier releases have stored into today's form. No other module knows an old key.

Saved state has had these formats:

    1   d4fd53f and f4c7015
    2   one `ServerLink` for all strategies, and plain names for all keys

Run folders, and the folders of federations, have had these:

    1   d4fd53f: a classification of arrays
    2   f4c7015: tasks and tables, described in `task.json`
    3   time and series in tables, forecasts, alarms and baselines
"""

from collections.abc import Mapping
from typing import Any

from flwr.app import ConfigRecord

from strategies.asynchronous.dispatch import Assignment
from thinwire_link import Replica
from thinwire_link.common import records
from thinwire_link.common.saving import State
from thinwire_link.protocol.feedback import ErrorFeedback

_CLASSES = {
    "Hello": "NodeInfo",
    "Mirror": "Replica",
    "Residual": "ErrorFeedback",
    "_Echo": "Echo",
    "_Flight": "PacketInTransit",
    "_Link": "PeerLink",
    "_Pending": "PendingMessage",
}
_DISSOLVED = ("DownFrame", "OwnReplica", "Update", "_Errand")
"""These classes are gone. Their objects are read as dictionaries of their fields."""
_FIELDS = {"owed": "residual", "flights": "queue", "heard": "last_round"}
_FIELDS |= {"best_accuracy": "best_score"}
_KEYS = {
    "roster": "registry",
    "hellos": "infos",
    "barren": "failed_rounds",
    "fruitful": "has_trained",
    "_early": "early_replies",
    "_final": "final_versions",
    "_turn": "schedule_round",
    "_left_in_turn": "replies_left",
    "_waiting_since": "last_arrival",
    "_claims": "examples",
    "_models": "items",
    "_given": "mean_sent",
    "server_optimizer": "optimizer",
}
"""The keys that have changed by more than the loss of their underscore."""
_DETECTED_IN_FORMAT_2 = ["channels", "scaling", "activation", "axes"]
_RECORDS = {"link.last": "link.last-sent", "peer.owed": "peer.residual"}


def class_of_format_1(name: str, fields: State) -> tuple[str, State]:
    """Return today's name of a stored class, and its fields under today's keys."""
    name = "dict" if name in _DISSOLVED else _CLASSES.get(name, name)
    return name, {_FIELDS.get(key, key): value for key, value in fields.items()}


def state_of_format_1(state: Any) -> Any:
    """Return the state of a server, a simulated node or a device in today's form."""
    if "roster" not in state:
        return _node(dict(state))
    server = _renamed(state)
    parts = ("registry", "grid", "strategy", "progress", "recorder")
    server |= {key: _renamed(server[key]) for key in parts}
    server["progress"] = {"epsilon": None, "spent": False, "best": None} | server["progress"]
    strategy = server["strategy"]
    if "broadcast" in strategy:
        server["strategy"] = _rounds(strategy)
    elif "dispatcher" in strategy:
        server["strategy"] = _asynchronous(strategy)
    elif "links" in strategy:
        strategy["links"] = _renamed(strategy["links"])
    return server


def _renamed(state: State | None) -> Any:
    return state and {_KEYS.get(key, key.lstrip("_")): value for key, value in state.items()}


def _link(shared: Replica, **known: Any) -> State:
    """Return the state of a `ServerLink`, given those parts that a strategy had."""
    catch_up: State = {"old_versions": {}, "follows": {}, "unconfirmed": set()}
    empty = {"feedback": ErrorFeedback(), "held": {}, "replicas": {"items": ()}, "levels": []}
    return {"shared": shared, "catch_up": catch_up, "bytes_up": 0, "bytes_down": 0, **empty} | known


def _rounds(old: State) -> State:
    link = _link(Replica({}))
    if shared := old["broadcast"]:
        replica = Replica(shared["model"], shared["version"], shared["memory"], (*shared["steps"],))
        link = _link(replica, feedback=shared["residual"])
    link |= {key: old[key] for key in ("held", "levels", "bytes_up", "bytes_down") if key in old}
    if catch_up := old.get("catch_up"):
        own = catch_up["own"].items()
        link["replicas"] = {"items": [(node, each["replica"]) for node, each in own]}
        link["catch_up"] = {
            "old_versions": catch_up["versions"],
            "follows": {node: each["follows"] for node, each in own},
            "unconfirmed": set(catch_up["unconfirmed"]),
        }
    strategy = _renamed(old["strategy"])
    late = [(update["outcome"], update["model"]) for update in strategy.pop("late", [])]
    return {"optimizer": None, **strategy, "link": link, "delay": {"late": late}}


def _asynchronous(old: State) -> State:
    dispatcher = _renamed(old["dispatcher"])
    mirrors = _renamed(dispatcher["mirrors"])
    errands = dispatcher["errands"].items()
    replicas = (
        (key.replace("stand-in", "repeated") if isinstance(key, str) else key, replica)
        for key, replica in mirrors["store"]["mirrors"]
    )
    link = _link(Replica(old["initial"]), feedback=mirrors["steps"], replicas={"items": replicas})
    if damper := _renamed(mirrors["brake"]):
        damper["cycle"] = damper.pop("schedule_round")
        damper["mean_sent"] = _renamed(damper["mean_sent"])
    dispatcher = {
        "in_flight": _renamed(dispatcher["arrivals"]),
        "assignments": {n: Assignment(e["node"], e["number"], e["version"]) for n, e in errands},
        "drift_versions": {n: e["caught_up"] for n, e in errands if "lambda" in e["config"]},
        "echo": dispatcher["last"],
    }
    parts = {key: _renamed(old[key]) for key in ("buffer", "balancer")}
    parts |= {"link": link, "damper": damper, "dispatcher": dispatcher}
    return {"optimizer": None} | old | parts


def _node(state: State) -> State:
    state = {_RECORDS.get(key, key): record for key, record in state.items()}
    numbers = dict(state.pop("link.numbers", {}))
    data = dict(state.pop("link.bytes", {}))
    if "version" in numbers:
        replica = {"version": numbers.pop("version"), "memory": data.pop("memory")}
        state["link.model.notes"] = ConfigRecord(replica)
        state["link.feedback.notes"] = ConfigRecord(numbers)
    if "introduction" in data:
        state["link.handshake.notes"] = ConfigRecord({"data": data.pop("introduction")})
    if data:
        state["link.sent.notes"] = ConfigRecord(data)
    if "reports" in state:  # Those of a direct consensus, which its server may not have yet.
        reports = {number: records.from_bytes(data) for number, data in state["reports"].items()}
        for report in reports.values():
            report["report"] = report.pop("account")
        state["reports"] = ConfigRecord({n: records.to_bytes(r) for n, r in reports.items()})
    return state


def settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return a stored config without the keys that are gone."""
    return {key: value for key, value in stored.items() if key != "series"}


def run_info(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return a stored `run.json` with today's keys."""
    info = {key: value for key, value in stored.items() if key not in ("waiting", "awaited")}
    if isinstance(info.get("config"), dict):
        info["config"] = settings(info["config"])
    if isinstance(data := info.get("data"), dict) and "task" not in data:
        task = {"task": "classification", "metric": "accuracy", "outputs": data.get("classes", [])}
        info["data"] = data | task
    config = info["config"] if isinstance(info.get("config"), dict) else {}
    if info.get("format") == 2 and config.get("privacy", "none") != "none":
        cause = "" if config.get("federation") else "the noise comes from the seed"
        info.setdefault("privacy", {"unit": "sample", "simulated": cause})
    return info


def member_settings(stored: dict[str, Any]) -> dict[str, Any]:
    """Return a server's or a device's settings. Formats 1 and 2 took code, but for privacy."""
    if stored.get("format") in (1, 2):
        return {"accept-code": str(stored.get("privacy", "none")).strip() == "none"} | stored
    return stored


def ledger(stored: Any) -> Any:
    """Return a stored privacy ledger in today's format. Format 1 had the other relation."""
    if stored["format"] != 1:
        return stored
    older = {"relation": "add or remove"}
    runs = {key: [steps | older for steps in run] for key, run in stored["runs"].items()}
    return {"format": 2, "runs": runs}


def description_in(info: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return the description of a run that has no `task.json`, since its format had none."""
    if info.get("format") == 1 and "data" in info:
        return description({"class_names": info["data"]["classes"]})
    return None


def description(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return a stored `task.json` as today's `Dataset.description`."""
    found = dict(stored)
    if "task" not in found:  # Format 1 had only the names of classes.
        names = found.pop("class_names")
        task = {"name": "classification", "outputs": names}
        found |= {"task": task, "columns": None, "format_1": True}
    if "format_1" in found:
        found["detected"] = [] if found.pop("format_1") else _DETECTED_IN_FORMAT_2
        found |= {"feature_names": [], "feature_means": [], "input_shapes": None}
        found["validated"] = False
    found.setdefault("is_private", False)
    if found["columns"]:
        found["columns"] = columns(found["columns"])
    return found


def columns(description: Mapping[str, Any]) -> dict[str, Any]:
    """Return stored `columns` with the values by which they give the samples that they gave."""
    if "horizon" not in description:
        return dict(description)
    horizon, sequence = description["horizon"], description.get("sequence")
    return {name: value for name, value in description.items() if name != "horizon"} | {
        "horizons": [horizon] if horizon else [],
        "test_stride": description.get("stride"),
        "test_files_apart": False,
        "ordered": bool(horizon or sequence or description.get("window") != 1),
        "time": [],
        "date_order": "",
        "dates_must_rise": True,
        "series": [sequence] if sequence else [],
        "interleaved": False,
        "missing": [],
    }
