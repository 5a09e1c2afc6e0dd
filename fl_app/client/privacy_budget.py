"""What a node may still spend under `privacy`, and where it keeps its ledger."""

import hashlib
import secrets
from pathlib import Path

from flwr.app import ConfigRecord, Context
from pydantic import ValidationError

from clients.privacy import DPSGD, accounting
from clients.privacy.accounting import Steps
from clients.privacy.ledger import Ledger
from fl_app import atomic
from fl_app.client import device_state
from fl_app.client.worker import Worker, identity
from fl_app.config import privacy
from fl_app.federation.folders import STATE
from thinwire_link.common.errors import InputError
from thinwire_link.common.keystream import KEY_BYTES, KeyStream

LEDGER_FILE, _LEDGER = "privacy.json", "ledger"


def read_ledger(device: Path) -> Ledger:
    """Return the ledger in a device's folder. A damaged one is never taken for an empty one."""
    path = device / STATE / LEDGER_FILE
    try:
        return Ledger.model_validate_json(path.read_bytes()) if path.exists() else Ledger()
    except ValidationError:
        raise InputError(f"{path} is damaged; without it, all spent privacy is forgotten") from None


class PrivacyBudget:
    """One node's budget: the run's ε for this run, and its owner's ε for all runs together.

    The noise is fixed before the node's first step of a run, and so is the most steps that it
    takes. A device's ledger is a file of its own, and a simulated node's is part of its state.
    """

    def __init__(self, worker: Worker, context: Context) -> None:
        train_config, self._worker, self._context = worker.experiment.train_config, worker, context
        assert train_config.privacy
        self._privacy: DPSGD = train_config.privacy
        self._run = device_state.run_key(context).hex()
        if self._run and not worker.device:
            raise InputError(
                "privacy: a SuperNode keeps its ledger in a device's folder; "
                "write those with thinwire federate"
            )
        self._shard, nodes = identity(context)
        self._examples = len(worker.plan.shards[self._shard].train)
        self._rounds = privacy.planned_rounds(worker.config, nodes)
        self._ledger = read_ledger(worker.device.folder) if worker.device else self._from_state()

    def _from_state(self) -> Ledger:
        kept = self._context.state.get(_LEDGER, ConfigRecord()).get(_LEDGER)
        return Ledger.model_validate_json(kept) if isinstance(kept, str) else Ledger()

    def _steps(self, rounds: int) -> Steps:
        train_config, wanted = self._worker.experiment.train_config, self._privacy
        rate = min(train_config.batch_size / self._examples, 1.0)
        count = train_config.steps_per_round(self._examples)
        if taken := self._ledger.of(self._run):
            return Steps(rate=rate, noise=taken[0].noise, count=rounds * count)
        noise = accounting.noise_multiplier(
            rate, self._rounds * count, wanted.epsilon, wanted.delta
        )
        return Steps(rate=rate, noise=noise, count=rounds * count)

    @property
    def epsilon(self) -> float:
        """What the node has spent in this run."""
        return accounting.epsilon(self._ledger.of(self._run), self._privacy.delta)

    @property
    def earlier_epsilon(self) -> float:
        """What the node has spent in other runs, at this run's δ."""
        others = (
            steps for key, run in self._ledger.runs.items() if key != self._run for steps in run
        )
        return accounting.epsilon(others, self._privacy.delta)

    def allows(self, rounds: int = 1) -> bool:
        """Whether so many further rounds stay within both limits."""
        if not self._examples:
            return True
        after = self._ledger.after(self._run, self._steps(rounds))
        limits = [(after.of(self._run), self._privacy), (after.all_steps, self._worker.demand)]
        return all(
            # The accountant's rounding may differ in the last bit from one sum to another.
            accounting.epsilon(steps, limit.delta) <= limit.epsilon * (1 + 1e-12)
            for steps, limit in limits
            if limit
        )

    def check_run(self) -> None:
        """Refuse a new run that the owner's budget would not see through."""
        demand = self._worker.demand
        if demand and not self._ledger.of(self._run) and not self.allows(self._rounds):
            spent = accounting.epsilon(self._ledger.all_steps, demand.delta)
            raise InputError(
                f"privacy: device {self._shard} allows {demand} for all its runs together and has "
                f"spent ε={spent:.3g}, so it cannot afford a run with {self._privacy}"
            )

    def spend(self) -> tuple[Steps, KeyStream]:
        """Enter a round that `allows` has let pass. Return its steps and its randomness.

        A device's entry is on its disk before this returns, and its randomness is the system's.
        """
        steps = self._steps(1)
        self._ledger = self._ledger.after(self._run, steps)
        text = self._ledger.model_dump_json()
        if device := self._worker.device:
            (device.folder / STATE).mkdir(exist_ok=True)
            with atomic.replacing(device.folder / STATE / LEDGER_FILE) as draft:
                draft.write_text(text, encoding="utf-8")
            return steps, KeyStream(secrets.token_bytes(KEY_BYTES))
        self._context.state[_LEDGER] = ConfigRecord({_LEDGER: text})
        taken = sum(each.count for each in self._ledger.all_steps)
        seed = f"{self._worker.config.seed}/privacy/{taken}/{self._shard}".encode()
        return steps, KeyStream(hashlib.sha256(seed).digest()[:KEY_BYTES])
