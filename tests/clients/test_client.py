import numpy as np
import pytest
from flwr.client import NumPyClient

from clients.backend import keras
from clients.client import ShardClient
from clients.data.dataset import Source, prepare
from clients.keras_learner import KerasLearner
from clients.models.architectures import ARCHITECTURES
from clients.models.building import ModelSpec
from clients.shards import Plan, Shard, Sharding
from clients.training.config import TrainConfig
from clients.training.optimizers import Adam
from tests.support import toy_dataset


def parts_of(data, plan, model="tests.own:small", **options):
    spec = ModelSpec(name=model, sample_shape=data.sample_shape, task=data.task)
    return KerasLearner(spec, TrainConfig(**options)), data, plan


def test_evaluation_by_hand():
    data = toy_dataset([0, 0, 0, 1, 1, 2], test_labels=[0, 1, 1, 0, 2])
    shard = Shard(np.arange(5), data.y_train[:5], evaluation=np.arange(4))
    client = ShardClient(*parts_of(data, Plan([shard], [], np.array([0, 4]), [])), 0)
    assert isinstance(client, NumPyClient)
    # The model says class 0 for samples 0 and 1, and class 1 for the rest.
    _, examples, metrics = client.evaluate([np.float32([[0, 2, 0]]), np.float32([0, -3, -9])], {})
    assert examples == 4
    assert [metrics[f"examples-{label}"] for label in range(3)] == [2, 2, 0]
    assert [metrics[f"correct-{label}"] for label in range(3)] == [1, 1, 0]
    assert (metrics["self-accuracy"], metrics["shared-accuracy"]) == (0.8, 0.5)
    loss, _, metrics = client.evaluate([np.zeros((1, 3)), np.zeros(3)], {})
    assert [loss, metrics["self-loss"], metrics["shared-loss"]] == pytest.approx([np.log(3)] * 3)


def test_the_count_is_of_the_rebalanced_data():
    data = toy_dataset([0] * 9 + [1] * 3)
    client = ShardClient(*parts_of(data, Sharding().plan(data, 1), rebalance=True, batch_size=2), 0)
    _, examples, _ = client.fit(client.get_parameters({}), {})
    assert examples == 6
    assert client.optimizer_state[0] == 3  # Steps taken.


def recurrent(input_shape, num_classes):
    layers = keras.layers
    hidden = [layers.GaussianNoise(0.1), layers.LSTM(4, dropout=0.2, recurrent_dropout=0.2)]
    model = keras.Sequential([keras.Input(input_shape[:2]), *hidden, layers.Dense(num_classes)])
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def test_a_compiled_recurrent_model_on_sequences_trains_repeatably(rng, monkeypatch):
    monkeypatch.setitem(ARCHITECTURES, "mlp", recurrent)
    x, y = rng.normal(size=(20, 5, 2)), np.arange(20) % 2
    data = prepare(Source(x, y, x, y))
    client = ShardClient(*parts_of(data, Sharding().plan(data, 1), "mlp"), 0)
    start = client.get_parameters({})
    first, second = (client.fit(start, {})[0][0] for _ in range(2))
    assert np.array_equal(first, second)
    assert not np.array_equal(first, start[0])


def test_a_cached_model_carries_nothing_over_from_another_node(rng):
    x, y = rng.integers(256, size=(60, 6, 6, 3), dtype=np.uint8), np.arange(60) % 3
    data = prepare(Source(x, y, x, y))
    model = "tests.own:small(dropout=0.5, batch_norm=true)"
    options = {"optimizer": Adam(), "augment": True, "batch_size": 8, "learning_rate": 0.01}
    parts = parts_of(data, Sharding().plan(data, 3), model, **options)
    start = list(parts[0].initial.values())

    def fit(shard, number):
        weights, _, _ = ShardClient(*parts, shard).fit(start, {"server-round": number})
        return b"".join(array.tobytes() for array in weights)

    def scores():
        return ShardClient(*parts, 2).evaluate(start, {})

    alone, judged = fit(2, 4), scores()
    assert len({alone, fit(0, 4), fit(2, 1)}) == 3
    assert fit(2, 4) == alone
    assert scores() == judged
