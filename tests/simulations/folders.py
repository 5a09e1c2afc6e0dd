"""Run folders with made-up figures."""

import numpy as np

from clients.tasks import TASKS
from fl_app.config import Config
from fl_app.run_folder import RunFolder


def made_up(
    path,
    accuracies,
    *,
    sent=100,
    status="finished",
    nodes=3,
    classes=("a", "b"),
    target=None,
    by_node=True,
    epsilon=None,
    **settings,
):
    """Each round sends `sent` bytes up and as many down, in 2 simulated seconds and 5 joules."""
    path.mkdir(parents=True)
    folder, rng = RunFolder(path), np.random.default_rng(0)
    config = Config().as_run_config() | {key.replace("_", "-"): v for key, v in settings.items()}
    data, linked = {"hash": "0", "classes": list(classes)}, config["strategy"] == "consensus"
    error = {"error": "<b>out of memory</b>"} if status == "failed" else {}
    folder.update_info(status=status, config=config, nodes=nodes, data=data, target=target, **error)
    cells = [
        {"node": n, "class": c, "name": name}
        for n in range(nodes)
        for c, name in enumerate(classes)
    ]
    if by_node:
        folder.append("shards", (cell | {"examples": rng.integers(50)} for cell in cells))
    if linked:
        folder.append(
            "links", ({"sender": n, "receiver": (n + 1) % nodes, "share": 1} for n in range(nodes))
        )
    for number, accuracy in enumerate(accuracies):
        costs = {"bytes_up": sent, "bytes_down": sent, "bytes_peer": 0, "bytes_uncompressed": 2000}
        costs |= {"message_bytes": 3 * sent, "simulated_seconds": 2, "joules": 5}
        if number and by_node:
            statuses = rng.choice(["trained", "idle", "missing"], nodes, p=[0.6, 0.35, 0.05])
            rows = (
                {"node": n, "status": s, "staleness": n % 3, "accuracy": rng.random()}
                for n, s in enumerate(statuses)
            )
            folder.append("nodes", (row | {"round": number} for row in rows))
            scores = {"round": number, "examples": 4}
            folder.append(
                "classes",
                (cell | scores | {"accuracy": (accuracy or 0) * rng.random()} for cell in cells),
            )
        row = {
            "round": number,
            "accuracy": accuracy,
            "epsilon": epsilon,
            "disagreement": 1 / (number + 1) if linked else None,
        }
        folder.append("rounds", [row | {key: value * bool(number) for key, value in costs.items()}])
    return path


def of_task(path, task, scores, *, outputs=("temp",), data="1", samples=40, nodes=3, **settings):
    """Make a finished run of any task, with its metric's `scores` and its last model's tables."""
    path.mkdir(parents=True)
    folder, rng, kind = RunFolder(path), np.random.default_rng(0), TASKS[task]
    sent, warnings = settings.pop("sent", 100), settings.pop("warnings", [])
    config = Config().as_run_config() | {key.replace("_", "-"): v for key, v in settings.items()}
    names, linked = list(outputs), config["strategy"] == "consensus"
    y, answers = _ANSWERS[task](rng, samples, len(names))
    fitted = kind.fitted(names, rng.normal(size=(samples, 2)), y)
    described = {"hash": data, "task": task, "metric": kind.metric, "outputs": names}
    described["classes"] = strata = fitted.strata_names
    folder.update_info(
        status="finished", config=config, nodes=nodes, data=described, warnings=warnings
    )
    cells = [{"node": n, "class": c, "name": s} for n in range(nodes) for c, s in enumerate(strata)]
    folder.append("shards", (cell | {"examples": rng.integers(50)} for cell in cells))
    if linked:
        ring = ({"sender": n, "receiver": (n + 1) % nodes, "share": 1} for n in range(nodes))
        folder.append("links", ring)
    metric, others = kind.node_metric, set(fitted.metrics(y, answers)) - {kind.metric}
    for number, score in enumerate(scores):
        row = {"round": number, "bytes_up": sent * bool(number), "bytes_down": 0, "bytes_peer": 0}
        if score is not None:
            factor = 1.25 if kind.lower_is_better else 0.5
            row |= {kind.metric: score, "loss": score**2, **dict.fromkeys(others, factor * score)}
            row[f"worst_{metric}"] = factor * score if linked else None
        folder.append("rounds", [row | {"bytes_uncompressed": 2000 * bool(number)}])
        own = (
            {"round": number, "node": n, "status": "trained", "loss": n, "self_loss": 10 + n}
            | {metric: score * (1 - n / nodes / 2), f"self_{metric}": score / 2}
            for n in range(nodes)
        )
        if number and score is not None:
            folder.append("nodes", own)
    for table, rows in fitted.test_tables(y, answers).items():
        folder.append(table, rows)
    return path


def _classes(rng, samples, size):
    """The later classes are rare, and the last is always taken for the first."""
    y = rng.choice(size, samples, p=(shares := 1 / np.arange(1, size + 1)) / shares.sum())
    answers = np.where(rng.random(samples) < 0.8, y, (y + rng.integers(1, 4, samples)) % size)
    return y, np.where(y == size - 1, 0, answers)


def _labels(rng, samples, size):
    return (rng.random((samples, size)) < 0.3).astype(float), rng.random((samples, size)) < 0.3


def _numbers(rng, samples, size):
    y = rng.normal(55, 17, (samples, size)) * 30.0 ** np.arange(size)
    return y, y + rng.normal(0, 0.3, y.shape) * y.std(axis=0)


def _errors(rng, samples, size):
    errors = rng.lognormal(-3, 0.5, samples) * np.where(rng.random(samples) < 0.02, 60, 1)
    return np.zeros((samples, 1)), np.column_stack([errors, errors, np.ones(samples), errors])


_ANSWERS = dict(zip(TASKS, (_classes, _labels, _numbers, _errors), strict=True))
