"""Made-up logs for the tests of tables."""

import numpy as np
import pandas as pd


def hourly(rows=200, seed=0, offset=0.0):
    """A daily wave `y`, and a second reading."""
    rng = np.random.default_rng(seed)
    wave = offset + 20 + 5 * np.sin(np.arange(rows) * np.pi / 12) + rng.normal(0, 0.2, rows)
    times = pd.date_range("2024-01-10", periods=rows, freq="h")
    return pd.DataFrame({"time": times, "y": wave.round(2), "damp": (90 - 2 * wave).round(1)})


def every_row(source):
    return np.concatenate([source.x_train[:], source.x_test[:]])


def assert_same_samples(source, clean):
    np.testing.assert_allclose(every_row(source), every_row(clean), atol=1e-5)
    np.testing.assert_array_equal(source.y_train, clean.y_train)
    np.testing.assert_array_equal(source.y_test, clean.y_test)


def has_note(source, text):
    return any(text in note for note in source.notes)
