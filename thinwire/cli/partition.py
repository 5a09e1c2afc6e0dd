"""`thinwire partition`: shards on disk, and a table of who has what."""

import shlex
from dataclasses import fields
from pathlib import Path

import numpy as np
import pandas as pd

from clients.data import DataOptions
from clients.shards import index_files
from fl_app.config import Config
from fl_app.experiment import Experiment
from thinwire_link.common.errors import one_line


def write_and_show(config: Config, nodes: int, out: Path) -> None:
    """Write the shards that a run with this config would derive, and print their label counts."""
    # Validation samples are the run's to hold out, of these shards as of any others.
    whole = config.model_copy(update={"target_accuracy": 0, "target_loss": 0, "patience": 0})
    experiment = Experiment(whole)
    data, plan = experiment.data, experiment.plan(nodes)
    own, evaluation = experiment.sharding.own_indices(data, nodes)
    index_files.write_shards(out, own, evaluation, plan.shared)

    counts = plan.label_counts(data.num_classes)
    names = [one_line(name, 20) for name in data.class_names]
    table = pd.DataFrame(np.column_stack([counts, counts.sum(axis=1)]), columns=[*names, "total"])
    print(table.rename_axis(columns="node").to_string())
    if len(plan.shared):
        print(f"Each node's counts include {len(plan.shared)} shared samples.")
    for note in experiment.notes(nodes):
        print(f"Note: {one_line(note)}")
    read_by = {field.name.replace("_", "-") for field in fields(DataOptions)} & set(config.given())
    values = config.as_run_config()
    listed = {
        "dataset": config.dataset,
        **{key: values[key] for key in sorted(read_by)},
        "shards": out,
    }
    pairs = (shlex.quote(f"{key}={value}") for key, value in listed.items())
    print(f"Train on them with: thinwire run -c {' -c '.join(pairs)}")
