"""From a config to the parts of a run. The server and every node build the same ones."""

import contextlib
import copy
import hashlib
import json
import os
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

import thinwire_link
from clients import data, shards
from clients.client import ShardClient
from clients.data import rescaling
from clients.data.scaling import Scaling, chosen_scaling
from clients.data.windows import values_of
from clients.learner import Learner
from clients.lite.program import Program
from clients.models import choice, saved
from clients.training import optimizers
from clients.training.config import TrainConfig
from fl_app.config import Config, conditions, peers, privacy
from fl_app.experiment import programs
from fl_app.federation.parcel import Parcel
from fl_app.run_folder import RunFolder
from strategies.consensus.graphs.network import Network
from strategies.registry import NodeInfo
from strategies.scheduling.schedule_file import ScheduleFile
from thinwire_link.common import notation, records
from thinwire_link.common.errors import FederationError, InputError, describe, one_line
from thinwire_link.common.records import Weights
from thinwire_link.protocol.whole import checksum
from thinwire_link.secure import least_nodes

if TYPE_CHECKING:
    from clients.keras_learner import KerasLearner

_HIGHEST_ADAPTIVE_RATE = 0.01
"""A learning rate above this is meant for SGD: Adam would diverge with it."""


class NeedsCode(Exception):
    """A model can reach a device only as code. The text says why."""


class Experiment:
    """A config with its data. Only its `learner` needs TensorFlow."""

    has_public_test_set = True
    """Whether the test samples are the server's, and not a device's own."""
    threads: int | None = None
    """The threads of each of TensorFlow's operations, if this process is to fix them."""
    uses_litert = False
    """Whether this is the experiment of a node that trains with LiteRT."""
    is_dealt = False
    """Whether this machine was handed its part of the data, and has not read the data set."""
    _received = Parcel()

    def __init__(self, config: Config, given: data.Dataset | None = None) -> None:
        self.config = config
        self.data = given or data.load(config.data_source, self._data_options(config))
        named = config.start_model or config.model
        named = choice.automatic(self.data) if named == "auto" else named
        self.model_name = choice.choose(named, self.data.sample_shape)
        for key in set(config.given()) & set(self.data.task.refused_settings):
            raise InputError(f"{key}: it has no meaning for task={self.data.task.name}")
        if config.class_weights != "none" and not getattr(self.data.task, "shares", None):
            raise InputError("class-weights: the federation's folders lack the classes' shares")
        images = len(self.data.sample_shape) in (2, 3) and self.data.columns is None
        if config.augment and not images:
            raise InputError(f"augment: samples of shape {self.data.sample_shape} are not images")
        self._plans: dict[int, shards.Plan] = {}
        self._networks: dict[int, Network] = {}

    @staticmethod
    def _data_options(config: Config) -> data.DataOptions:
        folder = RunFolder(config.path(config.output_dir))
        resumed = config.resume and (folder.path / "rounds.csv").exists()
        stored = folder.description() if resumed else None
        return config.data_options(json.dumps(stored) if stored else "")

    @property
    def knows_labels(self) -> bool:
        """Whether the run may record the nodes' label counts."""
        return not self.data.is_private

    @property
    def scores_own_samples(self) -> bool:
        """Whether the run's scores are of the nodes' own samples, and not of the test set."""
        return False

    @property
    def holds_out(self) -> bool:
        """Whether some training samples are kept for validation, and from every node.

        A classifier loses more by those samples than it gains by the choice of its round.
        """
        config = self.config
        pays = self.data.task.lower_is_better and not (config.shards or config.dp_sgd)
        is_asked = "validation-fraction" in config.given()
        return config.validates or (self.data.validated and (pays or is_asked))

    @cached_property
    def sharding(self) -> shards.Sharding:
        """How the data is split into shards."""
        config = self.config
        return shards.Sharding(
            partition=config.partition,
            folder=config.path(config.shards) if config.shards else None,
            shared_files=config.shared_files,
            shared_per_class=config.shared_per_class,
            validation_fraction=config.validation_fraction if self.holds_out else 0.0,
            seed=config.seed,
        )

    def plan(self, nodes: int) -> shards.Plan:
        """Return the shards of `nodes` nodes."""
        if nodes not in self._plans:
            noisy = conditions.Roles.of(self.config, nodes).noisy
            self._plans = {nodes: self.sharding.plan(self.data, nodes, noisy)}
        return self._plans[nodes]

    def network(self, nodes: int) -> Network:
        """Return the graph between `nodes` nodes. It is built and surveyed only once."""
        if nodes not in self._networks:
            self._networks = {nodes: peers.network(self.config, nodes)}
        return self._networks[nodes]

    def check(self, nodes: int, *, deployed: bool = False) -> None:
        """Refuse settings that do not fit so many nodes, or that a new run would ignore.

        `deployed` says that the nodes are devices, even if the config names no federation.
        """
        config = self.config
        if not config.resume:
            config.refuse_ignored([*self._stored_keys(), *["quorum"] * deployed])
        if notation.is_path(config.model):
            saved.check(config.path(config.model), remote=config.is_remote)
        conditions.clock(config, nodes)
        conditions.Roles.of(config, nodes)
        if config.active_nodes > nodes:
            raise InputError(f"active-nodes: it is {config.active_nodes}, but the run has {nodes}")
        if config.quorum > (most := config.active(nodes)):
            raise InputError(f"quorum: it is {config.quorum}, but only {most} nodes are active")
        if config.secure_aggregation and most < (least := least_nodes(nodes)):
            cause = "a sum over one node would be that node's update"
            cause = cause if most < 2 else f"a sum needs {least} of {nodes} nodes, not {most}"
            raise InputError(f"secure-aggregation: {cause}")
        self.peer_addresses()
        if isinstance(schedule := config.parsed_schedule(), ScheduleFile):
            schedule.check(nodes)
        network = self.network(nodes)
        # The last two checks are slow with many nodes.
        if not len(self.plan(nodes).validation) and config.validates and not self.is_dealt:
            raise InputError("validation-fraction: it holds out no sample of so small a data set")
        is_private = deployed and self.data.is_private
        if is_private and (cause := privacy.shared_rows(config, self.data, self.plan(nodes))):
            raise InputError(f"privacy: ε would not hold, since {cause}")
        if config.has_peers:
            peers.check_graph(config, network)

    def _stored_keys(self) -> list[str]:
        """Return the keys whose values were stored earlier, and not given for this run."""
        return []

    def peer_addresses(self) -> list[str]:
        """Return where the devices listen for neighbours, or nothing if packets are relayed."""
        if self.config.peer_links == "direct":
            raise InputError(
                "peer-links: direct links need a federation with its devices' addresses"
            )
        return []

    def node_info(self, number: int, nodes: int) -> NodeInfo:
        """Return a shard's answer to the registry's query."""
        shard = self.plan(nodes).shards[number]
        return NodeInfo(
            shard=number,
            nodes=nodes,
            examples=len(shard.train),
            digest=shard.digest(self.data),
            work=self.work(shard),
        )

    def admit(self, info: NodeInfo) -> None:
        """Raise `FederationError` if a node does not belong to the run."""
        if info.digest != self.plan(info.nodes).shards[info.shard].digest(self.data):
            raise FederationError(f"node {info.shard} has other data or shards than the server")

    def training_samples(self, nodes: int) -> int:
        """Return the number of samples that are not held out for validation."""
        return len(self.data.y_train) - len(self.plan(nodes).validation)

    @property
    def scaling(self) -> Scaling:
        """How the model scales raw samples."""
        x = values_of(self.data.measurable[0])
        return chosen_scaling(self.config.input_scaling, x, self.data.scaling)

    def work(self, shard: shards.Shard) -> int:
        """Return the examples that a shard trains on in a round, repeats included."""
        kept = np.arange(len(shard.train))
        if self.config.rebalance:
            kept = shards.rebalanced(shard.labels, self.data.num_classes, np.random.default_rng(0))
        spacing = self.data.spacing if self.config.dp_sgd else 1
        return self.train_config.work(len(kept[::spacing]))

    def notes(self, nodes: int) -> list[str]:
        """Return what the user should know of the data and the shards."""
        config, classes = self.config, self.data.num_classes
        return [
            *self.data.notes,
            *shards.remarks(self.plan(nodes), classes, config.batch_size, config.rebalance),
            *conditions.notes(config, nodes),
            *privacy.notes(config, self.data, self.plan(nodes)),
            *(peers.notes(config, self.network(nodes)) if config.has_peers else ()),
        ]

    @property
    def optimizer(self) -> tuple[str, float]:
        """The optimizer and its learning rate, with what `auto` stands for."""
        name = self.config.optimizer
        rate = None if self.config.learning_rate == "auto" else self.config.learning_rate
        is_for_sgd = rate > _HIGHEST_ADAPTIVE_RATE if rate else self.config.dp_sgd
        if name == "auto" and is_for_sgd:
            name = "sgd"
        elif name == "auto":
            name, suited = choice.optimizer_for(self.model_name, self.data)
            rate = suited if rate is None else rate
        return name, optimizers.parse(name).default_rate if rate is None else rate

    @property
    def _rate_follows_noise(self) -> bool:
        is_sgd = isinstance(optimizers.parse(self.optimizer[0]), optimizers.SGD)
        return bool(self.config.dp_sgd) and is_sgd and self.config.learning_rate == "auto"

    @cached_property
    def train_config(self) -> TrainConfig:
        """How a node trains."""
        config = self.config
        optimizer, rate = self.optimizer
        return TrainConfig(
            epochs=config.local_epochs,
            steps=config.local_steps,
            batch_size=config.batch_size,
            optimizer=optimizers.parse(optimizer),
            learning_rate=rate,
            decay=config.learning_rate_decay,
            decay_steps=config.learning_rate_decay_steps,
            clip_norm=config.clip_norm,
            clip_mode=config.clip_mode,
            rebalance=config.rebalance,
            augment=config.augment,
            class_weights=config.class_weights == "balanced",
            proximal_mu=config.proximal_mu,
            privacy=config.dp_sgd,
            rate_follows_noise=self._rate_follows_noise,
        )

    @cached_property
    def learner(self) -> Learner:
        """What trains, scores and saves the run's model. For Keras, this imports TensorFlow."""
        return self._new_learner()

    def _new_learner(self) -> Learner:
        if kind := self._own_learner:
            options = notation.parse_call(self.model_name)[1]
            return kind(self.data, self.train_config, self.config.seed, **options)
        if self.uses_litert:
            from clients.lite.learner import LiteLearner

            return LiteLearner(self.program, self.data.task, self.train_config, self.config.threads)
        return self._keras_learner

    @cached_property
    def _own_learner(self) -> type[Learner] | None:
        """The subclass of `Learner` that the setting `model` names, if it names one."""
        with contextlib.suppress(InputError):  # Building the model says what is wrong with it.
            name = notation.parse_call(self.model_name)[0]
            kind = None if self._received.network else notation.lookup(name, {})
            return kind if isinstance(kind, type) and issubclass(kind, Learner) else None
        return None

    @property
    def needs_program(self) -> bool:
        """Whether the model cannot be built before the server has sent or confirmed its program."""
        return False

    def forget_model(self) -> None:
        """Have the model built anew, since what it is built from has changed."""
        for name in ("learner", "_keras_learner", "program"):
            vars(self).pop(name, None)

    def recipe(self, learner: Learner, *others: object) -> str:
        """Return a hash of all that decides a model's answers but its weights, and of `others`."""
        described = self.data.description()
        parts = [described[key] for key in ("task", "scaling", "columns")]
        text = json.dumps([parts, self.model_name, learner.outline, self.config.loss, others])
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    @cached_property
    def program(self) -> Program:
        """The fresh model for LiteRT. Raise `InputError` with the layer that has no such form."""
        learner = self._keras_learner
        config = learner.train_config
        recipe = self.recipe(
            learner, config.batch_size, config.class_weights, checksum(learner.initial)
        )
        some = np.arange(min(config.batch_size, len(self.data.y_test)))
        samples = self.data.x_test[some], self.data.y_test[some]
        return programs.made(learner, recipe, samples, self._kept_program)

    @property
    def _kept_program(self) -> Path | None:
        return None

    @cached_property
    def _keras_learner(self) -> "KerasLearner":
        from clients.backend import limit_threads
        from clients.keras_learner import KerasLearner
        from fl_app.experiment.model_spec import model_spec

        if self.threads is not None:
            limit_threads(self.threads)
        # A user's function may open files, such as trained weights, by relative paths.
        base = self.config.base_dir
        with contextlib.chdir(base if os.path.isdir(base) else os.curdir):
            spec = model_spec(self.config, self.model_name, self.data, self.scaling, self._received)
            return KerasLearner(spec, self.train_config)

    def check_model(self) -> None:
        """Raise `InputError` if the model could not be trained or saved."""
        self.learner.check()
        if self.config.runtime == "litert" and not self._own_learner:
            _ = self.program

    def model_parcel(self) -> Parcel:
        """Return a user's model as its configuration. Raise `NeedsCode` if it has none."""
        if self.model_name in choice.SMALLEST_SIDE:
            return Parcel()
        if self.config.start_version:
            return self._received
        from clients.models.configuration import Configuration

        if (network := getattr(self.learner, "network", None)) is None:
            raise NeedsCode("it is no Keras model")
        try:
            found = Configuration.of(network)
        except Exception as error:
            raise NeedsCode(one_line(describe(error), 200)) from error
        if len(found.weights) > saved.MOST_BUNDLED_BYTES:
            raise NeedsCode(f"its own weights have over {saved.MOST_BUNDLED_BYTES // 10**6} MB")
        return Parcel(network=found.text, weights=found.weights)

    def link(self, nodes: int = 1) -> thinwire_link.Link:
        """Return the links' settings for the learner's model."""
        active = self.config.nominal_active(nodes)
        return thinwire_link.Link(
            uplink=privacy.codec(self.config, self.config.uplink, nodes),
            downlink=privacy.codec(self.config, self.config.downlink, nodes),
            error_feedback=self.config.error_feedback,
            seed=self.config.seed,
            rounds=self.config.synchronous_rounds(active),
            patience=self.config.synchronous_rounds(active, self.config.patience),
            record_rates=self.config.record_rates,
            secure=self.config.secure_aggregation,
            private=bool(self.config.dp_sgd),
        ).with_layout(self.learner.layout)

    def client(self, nodes: int, shard: int, **options: Any) -> ShardClient:
        """Return the client that trains a shard. `options` are further arguments of its class."""
        plan = self.plan(nodes)
        return ShardClient(self.learner, self.data, plan, shard, seed=self.config.seed, **options)

    def resolved_config(self) -> dict[str, Any]:
        """Return the config with the model, optimizer and rate that `auto` stands for."""
        optimizer, rate = self.optimizer
        resolved = {"model": self.model_name, "optimizer": optimizer, "learning-rate": rate}
        resolved |= self.config.codecs
        if self._rate_follows_noise:  # Each node has its own.
            resolved["learning-rate"] = "auto"
        resolved["window"] = (self.data.columns or {}).get("window", 1)
        return self.config.as_run_config() | resolved


class DealtExperiment(Experiment):
    """An experiment on a machine that is handed its data and its plan, and reads no data set."""

    is_dealt = True

    def __init__(self, config: Config, given: data.Dataset, plan: shards.Plan) -> None:
        super().__init__(config, given)
        self._plan = plan
        self.rescale(config.pooled_range)

    def rescale(self, pooled_range: str) -> None:
        """Take the scale that a value of the setting `pooled-range` gives, if it is not empty."""
        if pooled_range:
            self.config = self.config.model_copy(update={"pooled_range": pooled_range})
            wider = np.array(pooled_range.split(","), float).reshape(4, -1)
            self.data = rescaling.rescaled(self.data, wider)

    def plan(self, nodes: int) -> shards.Plan:
        """Return the plan."""
        return self._plan

    def _new_learner(self) -> Learner:
        """A run that goes on from a version starts with its weights."""
        learner = super()._new_learner()
        self.fresh_checksum = checksum(learner.initial)
        if self.config.start_version:
            weights = self._stored_weights(learner.initial)
            if records.outline(weights) != records.outline(learner.initial):
                raise InputError(
                    f"model: {self.model_name} has changed since that version was made"
                )
            learner = copy.copy(learner)
            learner.initial = weights
        return learner

    def _stored_weights(self, fresh: Weights) -> Weights:
        raise NotImplementedError
