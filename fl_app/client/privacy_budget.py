"""What a node may still spend under `privacy`, and where it keeps its ledger."""

import hashlib
import json
import math
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock
from flwr.app import ConfigRecord, Context

from clients.models.choice import private_rate
from clients.privacy import DPSGD, accounting
from clients.privacy.accounting import Steps
from clients.privacy.ledger import Ledger, PaidRound
from fl_app import atomic, migration
from fl_app.client import device_state
from fl_app.client.worker import Worker, identity
from fl_app.config import privacy
from fl_app.federation import folders
from fl_app.federation.folders import STATE
from thinwire_link.common.errors import InputError
from thinwire_link.common.keystream import KEY_BYTES, KeyStream

_LEDGER = "ledger"


def read_ledger(device: Path) -> Ledger:
    """Return the ledger in a device's folder. A damaged one is never taken for an empty one."""
    path = device / STATE / folders.LEDGER
    try:
        return _parsed(path.read_bytes()) if path.exists() else Ledger()
    except (ValueError, LookupError, TypeError, AttributeError):
        raise InputError(f"{path} is damaged; without it, all spent privacy is forgotten") from None


def _parsed(text: str | bytes) -> Ledger:
    return Ledger.model_validate(migration.ledger(json.loads(text)))


class _InState:
    """A simulated node's ledger, which is a part of its state."""

    def __init__(self, context: Context) -> None:
        self._state = context.state

    def read(self) -> Ledger:
        kept = self._state.get(_LEDGER, ConfigRecord()).get(_LEDGER)
        return _parsed(kept) if isinstance(kept, str) else Ledger()

    def write(self, ledger: Ledger) -> None:
        self._state[_LEDGER] = ConfigRecord({_LEDGER: ledger.model_dump_json()})

    @contextmanager
    def locked(self) -> Iterator[None]:
        yield


class _OnDisk:
    """A device's ledger, which all its threads and processes share."""

    def __init__(self, device: Path) -> None:
        self._device = device
        self._path = device / STATE / folders.LEDGER

    def read(self) -> Ledger:
        return read_ledger(self._device)

    def write(self, ledger: Ledger) -> None:
        with atomic.replacing(self._path) as draft:
            draft.write_text(ledger.model_dump_json(), encoding="utf-8")

    def locked(self) -> FileLock:
        return FileLock(self._path.with_suffix(".lock"))


class PrivacyBudget:
    """One node's budget: the run's ε for this run, and its owner's ε for all runs together.

    The noise is fixed before the node's first step of a run, and so is its number of steps.
    """

    def __init__(self, worker: Worker, context: Context) -> None:
        self._worker = worker
        self._train_config = worker.experiment.train_config
        assert self._train_config.privacy
        self._privacy: DPSGD = self._train_config.privacy
        self._run = device_state.run_key(context).hex()
        if self._run and not worker.device:
            raise InputError(
                "privacy: a SuperNode keeps its ledger in a device's folder; "
                "write those with thinwire federate"
            )
        self._shard, self._nodes = identity(context)
        self._store = _OnDisk(worker.device.folder) if worker.device else _InState(context)
        self._rounds = privacy.planned_rounds(worker.config, self._nodes)
        # A run that an earlier release began goes on as it was accounted for.
        self._is_older = any(each.relation != "replace" for each in self._taken)
        self._spacing = 1 if self._is_older else worker.experiment.data.spacing
        self._examples = math.ceil(len(worker.plan.shards[self._shard].train) / self._spacing)
        """The examples among which one step draws its batch."""

    @property
    def _taken(self) -> list[Steps]:
        return self._store.read().of(self._run)

    def _steps(self, rounds: int) -> Steps:
        wanted = self._privacy
        rate = min(self._train_config.batch_size / self._examples, 1.0)
        count = self._train_config.steps_per_round(self._examples)
        if taken := self._taken:
            return taken[0].model_copy(update={"rate": rate, "count": rounds * count})
        noise = accounting.noise_multiplier(
            rate, self._rounds * count, wanted.epsilon, wanted.delta
        )
        return Steps(rate=rate, noise=noise, count=rounds * count)

    @property
    def epsilon(self) -> float:
        """What the node has spent in this run."""
        return accounting.epsilon(self._taken, self._privacy.delta)

    @property
    def earlier_epsilon(self) -> float:
        """What the node has spent in other runs, at this run's δ."""
        runs = self._store.read().runs
        others = (steps for key, run in runs.items() if key != self._run for steps in run)
        return accounting.epsilon(others, self._privacy.delta)

    def allows(self, rounds: int = 1) -> bool:
        """Whether so many further rounds stay within both limits."""
        if not self._examples:
            return True
        after = self._store.read().after(self._run, self._steps(rounds))
        limits = [(after.of(self._run), self._privacy), (after.all_steps, self._worker.demand)]
        return all(
            # The accountant's rounding may differ in the last bits from one machine to another.
            accounting.epsilon(steps, limit.delta) <= limit.epsilon * (1 + 1e-12)
            for steps, limit in limits
            if limit
        )

    def check_run(self) -> None:
        """Refuse a new run that the owner's budget would not see through."""
        demand = self._worker.demand
        if demand and not self._taken and not self.allows(self._rounds):
            spent = accounting.epsilon(self._store.read().all_steps, demand.delta)
            raise InputError(
                f"privacy: device {self._shard} allows {demand} for all its runs together and has "
                f"spent ε={spent:.3g}, so it cannot afford a run with {self._privacy}"
            )

    def spend(self) -> PaidRound:
        """Enter a round in the ledger. A device's entry is on its disk before this returns."""
        with self._store.locked():
            if not self.allows():
                raise InputError("privacy: the node's budget is spent")
            steps = self._steps(1)
            self._store.write(self._store.read().after(self._run, steps))
        return PaidRound(steps, KeyStream(self._key()), self._learning_rate(steps), self._spacing)

    def _key(self) -> bytes:
        """Return the key of a round's noise and batches. A secret one is never kept."""
        if self._privacy.noise == "secret" and not (self._is_older and not self._worker.device):
            return secrets.token_bytes(KEY_BYTES)
        taken = sum(each.count for each in self._taken)
        seed = f"{self._worker.config.seed}/privacy/{taken}/{self._shard}".encode()
        return hashlib.sha256(seed).digest()[:KEY_BYTES]

    def _learning_rate(self, steps: Steps) -> float:
        config = self._worker.config
        if self._is_older or not self._train_config.rate_follows_noise:
            return self._train_config.learning_rate
        active = config.nominal_active(self._nodes)
        averaged = active if config.uses_codecs else 1
        rounds = self._privacy.rounds or config.synchronous_rounds(active)
        noise = steps.noise / (steps.rate * self._examples) / math.sqrt(averaged)
        momentum = getattr(self._train_config.optimizer, "momentum", 0.0)
        taken = sum(each.count for each in self._taken) / steps.count  # With this round.
        progress = (taken - 0.5) / max(self._rounds, taken)
        rate = private_rate(self._worker.experiment.data, noise, rounds * steps.count, progress)
        return rate * (1 - momentum) / self._privacy.clip
