"""A linear model in NumPy, for the tests of strategies, faults and resuming: `model=LINEAR`."""

import math

import numpy as np

from clients.learner import Learner, Trained
from thinwire_link.common.randomness import generator

LINEAR = "tests.linear:Linear"


class Linear(Learner):
    """Softmax regression by plain SGD, with momentum if the optimizer has that."""

    def __init__(self, data, train_config, seed):
        super().__init__(data, train_config, seed)
        self.scale = np.float32(data.scaling.scale)
        self.offset = np.float32(data.scaling.offset)
        shape = math.prod(data.sample_shape), data.num_classes
        kernel = generator(seed, "model").normal(0, 0.1, shape).astype("f4")
        self.initial = {"0": kernel, "1": np.zeros(shape[1], "f4")}

    def _forward(self, weights, x, y):
        rows = (np.float32(x) * self.scale + self.offset).reshape(len(x), -1)
        with np.errstate(all="ignore"):
            logits = rows @ weights[0] + weights[1]
            logits -= logits.max(axis=1, keepdims=True)
            logs = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
        return rows, np.exp(logs), -logs[np.arange(len(y)), y]

    def _backward(self, weights, x, y):
        rows, errors, losses = self._forward(weights, x, y)
        errors[np.arange(len(y)), y] -= 1
        errors /= len(y)
        return [rows.T @ errors, errors.sum(axis=0)], losses

    def gradient(self, weights, x, y, rng):
        return self._backward(weights, x, y)[0]

    def train(self, weights, state, batches, rng):
        momentum = getattr(self.train_config.optimizer, "momentum", 0)
        steps, *speeds = state or [np.zeros((), "i8"), *map(np.zeros_like, weights)]
        losses = []
        for positions, rate in zip(batches.positions, batches.rates, strict=True):
            gradient, each = self._backward(weights, *batches.fetch(positions))
            losses.append(each)
            pairs = zip(speeds, gradient, strict=True)
            with np.errstate(all="ignore"):
                speeds = [momentum * speed - rate * part for speed, part in pairs]
                weights = [w + speed for w, speed in zip(weights, speeds, strict=True)]
        loss = float(np.concatenate(losses).mean()) if losses else 0.0
        return Trained(list(weights), [np.asarray(steps + len(losses)), *speeds], loss)

    def answering(self, weights):
        def answer(x, y):
            _, outputs, losses = self._forward(weights, x, y)
            return outputs, float(losses.sum(dtype=float)), losses

        return answer

    def save(self, weights, path):
        with path.open("wb") as file:
            np.savez(file, *weights)
