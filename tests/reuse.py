"""Keras models and their compiled functions, which all runs in a test process share.

Building and tracing take four fifths of a small run. A learner keeps nothing from one call to the
next, so runs with the same model can share that work, as the nodes of one worker do.
"""

from dataclasses import replace
from functools import cache, cached_property

import joblib
from keras.src.saving import saving_lib

from clients.backend import limit_threads
from clients.keras_learner import KerasLearner

_OUTSIDE_THE_GRAPH = {"epochs": 1, "steps": 0, "learning_rate": 0.1, "decay": 1, "decay_steps": 0}
_made = {}

limit_threads(1)
# Keras means to cache this, but looks under another key. That is half of each save and load.
saving_lib.get_attr_skipset = cache(saving_lib.get_attr_skipset)


def _once(key, make):
    if key not in _made:
        _made[key] = make()
    return _made[key]


class ReusingLearner(KerasLearner):
    def __init__(self, spec, train_config):
        self._key = joblib.hash(spec)
        first = _once(self._key, lambda: KerasLearner(spec, train_config))
        vars(self).update(vars(first), train_config=train_config)

    @cached_property
    def trainer(self):
        traced = replace(self.train_config, **_OUTSIDE_THE_GRAPH)
        return _once((self._key, repr(traced)), lambda: KerasLearner.trainer.func(self))

    @cached_property
    def evaluator(self):
        key = self._key, self.train_config.class_weights
        return _once(key, lambda: KerasLearner.evaluator.func(self))

    def check(self):
        _once((self._key, "check", bool(self.train_config.privacy)), super().check)
