"""Tables, figures and the export for every task, and for runs on different data."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.io import loadmat

from fl_app.run_folder import RunFolder
from simulations import analysis, plots
from simulations.analysis.tables import as_latex, as_text
from tests.simulations.folders import made_up, of_task
from thinwire.cli import main
from thinwire_link.common.errors import InputError


def test_errors_are_better_when_lower(tmp_path):
    of_task(tmp_path / "a0", "regression", [20, 5, 4], label="a", strategy="consensus")
    of_task(tmp_path / "a1", "regression", [20, 3, 2], label="a", strategy="consensus", seed=1)
    of_task(tmp_path / "b", "regression", [20, None, 1234.56], label="b")
    of_task(tmp_path / "c", "regression", [20, 1, np.inf], label="c")
    summary = analysis.summarize(runs := analysis.load(tmp_path), target=4)
    assert summary.best_for_bytes.tolist() == [True, False, False]
    table = analysis.presented(summary)
    assert list(table)[:5] == ["variant", "n", "MAE", "RMSE", "worst node MAE"]
    assert table.MAE.tolist() == ["3.000 ± 1.414", "1,235", "not finite"]
    assert table.iloc[0, 3:5].tolist() == ["3.750", "3.750"]
    assert table["rounds to target"].tolist() == ["1.50 ± 0.71", "not reached", "1.00"]
    [axes] = plots.accuracy(runs).axes
    assert (axes.get_ylabel(), list(axes.lines[0].get_ydata())) == ("test MAE", [20, 4, 3])
    assert plots.best_for_bytes(runs).axes[0].get_ylabel() == "final test MAE"


def test_accuracy_against_epsilon_joins_the_best_rates(tmp_path):
    made_up(tmp_path / "open", [0.1, 0.95])
    with pytest.raises(plots.NothingToShow, match="no finished run is private"):
        plots.privacy(analysis.load(tmp_path))
    for n, (epsilon, rate, score) in enumerate([(8, 0.5, 0.9), (1, 0.2, 0.7), (1, 0.5, 0.6)]):
        settings = {"privacy": f"dp-sgd(epsilon={epsilon})", "learning_rate": rate}
        made_up(tmp_path / str(n), [0.1, score], epsilon=epsilon, **settings)
    [axes] = plots.privacy(analysis.load(tmp_path)).axes
    assert axes.lines[0].get_xydata().tolist() == [[1, 0.7], [8, 0.9]]
    assert [line.get_ydata()[0] for line in axes.lines if line.get_linestyle() == ":"] == [0.95]


def test_multilabel_runs_are_compared_by_macro_f1(tmp_path):
    of_task(tmp_path / "a", "multilabel", [0.1, 0.6, 0.8], outputs="xy")
    table = analysis.presented(analysis.summarize(runs := analysis.load(tmp_path), target=0.6))
    assert table.iloc[0, 2:4].to_dict() == {"macro F1 %": "80.00", "accuracy %": "40.00"}
    assert table["rounds to target"][0] == "1.00"
    assert plots.label_counts(runs).axes[0].get_ylabel() == "a sample's rarest label"
    with pytest.raises(InputError, match="macro F1 above 0 and up to 1, not 60"):
        analysis.to_target(runs, 60)


def test_runs_on_different_data_are_never_compared(tmp_path):
    for name, uplink, sent in (("a", "none", 1000), ("b", "sign", 500)):
        made_up(tmp_path / f"{name}0", [0.1, 0.5], uplink=uplink, sent=sent, by_node=False)
        other = {"uplink": uplink, "sent": sent // 10, "model": "cnn", "dataset": f"/{name}/x.npz"}
        of_task(tmp_path / f"{name}1", "classification", [0.1, 0.9], outputs="xy", **other)
    (tmp_path / "c").mkdir()
    failed = {"status": "failed", "config": {"dataset": "/b/x.npz"}}
    (tmp_path / "c" / "run.json").write_text(json.dumps(failed))
    summary = analysis.summarize(runs := analysis.load(tmp_path))
    assert {name: group.variants for name, group in runs.groups.items()} == {
        "digits": ["uplink=none", "uplink=sign"],
        "x.npz": ["uplink=none", "uplink=sign", "fedavg"],
    }
    best = summary[summary.best_for_bytes]
    assert best.accuracy.to_dict() == {"digits: uplink=sign": 0.5, "x.npz: uplink=sign": 0.9}
    assert as_text(summary).count("| uplink=sign | 1 ") == as_latex(summary).count("Data: ") == 2


def test_groups_of_one_file_are_named_by_what_differs(tmp_path):
    of_task(tmp_path / "a", "regression", [2], data="1", dataset="t.csv")
    of_task(tmp_path / "b", "regression", [2], data="2", dataset="t.csv")
    of_task(tmp_path / "c", "multilabel", [0.5], data="1", dataset="t.csv")
    runs = analysis.load(tmp_path)
    assert list(runs.groups) == [
        "t.csv, task=regression, data=1",
        "t.csv, task=regression, data=2",
        "t.csv, task=multilabel",
    ]
    with pytest.raises(InputError, match="mae and macro_f1, which share no axis"):
        plots.score(runs)


def test_the_confusion_matrix_keeps_names_and_shows_a_rare_class(tmp_path):
    names, counts = ["=1+1", "NA", "007"], [[90, 10, 0], [0, 0, 0], [2, 0, 0]]
    run = of_task(tmp_path / "a", "classification", [0.1, 0.5], outputs=names)
    (run / "confusion.csv").unlink()
    pairs = np.ndenumerate(counts)
    rows = ({"true": names[t], "predicted": names[p], "examples": n} for (t, p), n in pairs)
    RunFolder(run).append("confusion", rows)
    runs = analysis.load(run)
    assert runs.confusion.predicted.tolist() == names * 3
    axes = plots.confusion(runs).axes[0]
    shares = axes.images[0].get_array().tolist()
    assert shares == [[0.9, 0.1, 0], [None] * 3, [1, 0, 0]]
    assert [text.get_text() for text in axes.texts] == ["90", "10", "2"]
    assert axes.get_yticklabels()[2].get_text() == "007 (0 of 2)"


def test_of_very_many_classes_the_worst_are_drawn(tmp_path):
    names = list(map(str, range(101)))
    run = of_task(tmp_path / "a", "classification", [0.5], outputs=names, samples=2000, nodes=1)
    shares = plots.confusion(analysis.load(run)).axes[0].images[0].get_array()
    assert (shares.shape, shares[0, 0]) == ((25, 26), 0)
    assert shares.sum(axis=1).tolist() == pytest.approx([1] * 25)


def test_the_figures_of_a_regression(tmp_path):
    run = of_task(tmp_path / "a", "regression", [9, 6], outputs=["-t", "1"], strategy="consensus")
    runs, written = analysis.load(run), pd.read_csv(run / "predictions.csv")
    assert runs.predictions.name[:2].tolist() == ["-t", "1"]
    points = plots.predictions(runs).axes[1].collections[0].get_offsets()
    np.testing.assert_allclose(points, written[["truth", "prediction"]][1::2])
    heights = [bar.get_height() for bar in plots.node_errors(runs).axes[0].patches]
    assert heights == pytest.approx([6, 5, 4, 3, 3, 3])
    assert plots.topology(runs).axes[1].get_ylabel() == "test MAE of the node's own model"
    with pytest.raises(plots.NothingToShow, match="no confusion matrix"):
        plots.confusion(runs)


def test_the_histogram_of_an_autoencoder_has_every_finite_error(tmp_path):
    run = of_task(tmp_path / "a", "reconstruction", [2, 1], outputs=["error"])
    RunFolder(run).append("errors", [{"sample": 40, "error": 0}, {"sample": 41, "error": np.inf}])
    [axes] = plots.reconstruction_errors(runs := analysis.load(run)).axes
    assert (len(runs.errors), axes.patches[0].get_data().values.sum()) == (42, 41)
    assert "1 more" in axes.get_xlabel()
    assert plots.label_counts(runs).axes[0].get_ylabel() == "training samples"


@pytest.mark.parametrize("task", ["multilabel", "regression", "reconstruction"])
def test_the_export_of_a_task_without_classes(tmp_path, task, caplog):
    run, out = of_task(tmp_path / "a", task, [0.9, 0.6, 0.3]), tmp_path / "out"
    for kind in ("mat", "eval-text"):
        assert main(["export", str(run), "--format", kind, "--out", str(out)]) == 0
    history = loadmat(next(out.glob("*.mat")))["epoch_loss_history"]
    np.testing.assert_allclose(history, [[0.36, 0.09]])
    written = {path.name: np.loadtxt(path).tolist() for path in (out / "model2").iterdir()}
    assert written == {
        "self_EVAL.txt": [[11, 0.3], [11, 0.15]],
        "test_EVAL.txt": [[1, 0.5], [1, 0.25]],
    }
    assert f"before_training.txt does not apply: task={task}" in caplog.text
