import numpy as np
import pytest

from clients.training.config import TrainConfig


def test_each_epoch_uses_every_example_once(rng):
    batches = TrainConfig(epochs=2, batch_size=4).batches(10, rng)
    assert [len(batch) for batch in batches] == [4, 4, 2, 4, 4, 2]
    first, second = np.concatenate(batches).reshape(2, 10)
    assert sorted(first) == sorted(second) == list(range(10))
    assert first.tolist() != second.tolist()


def test_steps_override_epochs_and_use_full_batches(rng):
    batches = TrainConfig(epochs=9, steps=5, batch_size=4).batches(10, rng)
    assert [len(set(batch)) for batch in batches] == [4] * 5
    assert not set(batches[0]) & set(batches[1])


@pytest.mark.parametrize("steps", [0, 1])
def test_a_shard_smaller_than_a_batch_still_takes_a_step(steps, rng):
    train_config = TrainConfig(steps=steps, batch_size=50)
    assert [sorted(batch) for batch in train_config.batches(3, rng)] == [[0, 1, 2]]
    assert train_config.batches(0, rng) == []


def test_decay_by_round_and_by_step():
    assert TrainConfig(learning_rate=1, decay=0.5).rates(3, 2).tolist() == [0.25, 0.25]
    by_step = TrainConfig(learning_rate=1, decay=0.5, decay_steps=300)
    assert [by_step.rates(number, 1).item() for number in (300, 301, 601)] == [1, 0.5, 0.25]
