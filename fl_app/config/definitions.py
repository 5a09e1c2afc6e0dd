"""Every setting, with its default, its check, when it applies, its flags and its meaning.

`python -m thinwire.cli.settings_page` writes docs/settings.md and pyproject.toml's table from this.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, Literal, get_origin

import pydantic
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

import strategies
import thinwire_link
from clients.data.scaling import ScalingName
from clients.data.source import TEST_FRACTION, History
from clients.models import choice
from clients.privacy import parse as parse_privacy
from clients.shards import partitions
from clients.tasks import TASKS
from clients.training import losses, optimizers
from fl_app.config import per_node
from fl_app.config.types import (
    Amount,
    Applies,
    Count,
    Flag,
    Listed,
    Needs,
    PositiveAmount,
    PositiveCount,
    PositiveShare,
    Replaces,
    SetBySweep,
    Share,
    UsedWith,
    items,
    joined,
    number_or,
    parsed_by,
    switch,
)
from fl_app.shelf import NAME_PATTERN
from strategies import aggregation as aggregations
from strategies import server_optimizers
from strategies.asynchronous import staleness
from strategies.base import NamedStrategy
from strategies.consensus.graphs import topologies
from strategies.consensus.strategy import GradientExchange
from strategies.scheduling import schedules
from strategies.simulated.energy import Energy
from thinwire_link.common import notation
from thinwire_link.common.records import MAX_EXAMPLES

Columns = Annotated[str, BeforeValidator(joined)]
_Codec = Annotated[str, parsed_by(lambda text: text and thinwire_link.parse(text)), Flag.CHANGEABLE]
LINKS = ("uplink", "downlink")
EVALUATIONS = ("self", "shared", "classes")


def _evaluations(value: Any) -> str:
    text = str(joined(value)).lower()
    names = items({"true": "all", "on": "all", "false": "", "off": "", "none": ""}.get(text, text))
    if unknown := set(names) - {"all", *EVALUATIONS}:
        raise ValueError(f"should be all, none or some of {', '.join(EVALUATIONS)}, not {unknown}")
    return "all" if "all" in names else ",".join(names) or "none"


def _horizon(value: Any) -> int | str:
    """Return one horizon as a number, and several as text, in rising order."""
    texts = [text.removesuffix(".0") for text in items(str(joined(value)).strip("[]()"))]
    if not texts or not all(text.isdecimal() and int(text) < 2**31 for text in texts):
        raise ValueError(f"should be a whole number from 0, or several as in 1,2,6, not {value!r}")
    horizons = sorted({int(text) for text in texts})
    if len(horizons) == 1:
        return horizons[0]
    if horizons[0] == 0:
        raise ValueError("each of several horizons should be at least 1")
    return ",".join(map(str, horizons))


def _missing(text: str) -> str:
    return text.lower() if text.lower() in ("auto", "none") else ",".join(items(text)) or "none"


def _named(parse: Callable[[str], object], text: str) -> None:
    if not notation.is_path(text):  # A file is read once `base-dir` is known.
        parse(text)


def _or_auto(text: str, least: float = per_node.SMALLEST) -> None:
    if text != "auto":
        per_node.numbers(text, least=least)


def _window(value: Any) -> int | str:
    text = str(value).strip().lower().removesuffix(".0")
    if text != "auto" and not (text.isdecimal() and 0 < int(text) < 2**31):
        raise ValueError(f"should be auto or a whole number from 1, not {value!r}")
    return text if text == "auto" else int(text)


def _optimizer(text: str) -> None:
    if text != "auto":
        optimizers.parse(text)


def _strategy(name: str) -> None:
    if name not in strategies.STRATEGIES:
        raise ValueError(f"unknown name {name!r}{notation.suggestion(name, strategies.STRATEGIES)}")


def _task(name: str) -> None:
    if name not in (known := ["auto", *TASKS]):
        raise ValueError(f"unknown name {name!r}{notation.suggestion(name, known)}")


def _strategies(
    fits: Callable[[type[NamedStrategy]], bool], kind: type[Applies] = Applies
) -> Applies:
    """Return the condition that the run's strategy is one that `fits`."""
    names = " or ".join(name for name, cls in strategies.STRATEGIES.items() if fits(cls))
    return kind(f"strategy={names}", lambda config: fits(config.strategy_class))


def _or_without_sidelink(condition: Applies) -> Applies:
    """Without a sidelink, the packets of a consensus go up to the server and down again."""
    return Applies(
        f"{condition.text}, or neighbours with sidelink-bits-per-joule=none",
        lambda c: condition.holds(c) or (c.has_peers and c.sidelink_bits_per_joule == "none"),
    )


_PARAMETER_SERVER = _strategies(lambda cls: issubclass(cls, strategies.ParameterServer), Needs)
_ASYNCHRONOUS = Applies("asynchronous=true", lambda config: config.asynchronous)
_NEEDS_ASYNCHRONOUS = Needs(_ASYNCHRONOUS.text, _ASYNCHRONOUS.holds)
_AGGREGATES = _strategies(lambda cls: cls.aggregates)
_NEEDS_AGGREGATION = _strategies(lambda cls: cls.aggregates, Needs)
_NODES_TRAIN = _strategies(lambda cls: not cls.pools_samples)
_NEEDS_NODES_TO_TRAIN = _strategies(lambda cls: not cls.pools_samples, Needs)
_PEERS = _strategies(lambda cls: cls.has_peers)
_USED_WITH_PEERS = _strategies(lambda cls: cls.has_peers, UsedWith)
_USED_WITH_CODECS = _strategies(lambda cls: cls.aggregates or cls.has_peers, UsedWith)
_SERVER_MODEL = _strategies(lambda cls: not cls.own_models)
_NODES_SEND = _strategies(lambda cls: cls.has_peers or not cls.own_models)
_ACTIVE_COUNT = Applies(
    "a schedule that is no file, and nodes that train or local-steps",
    lambda c: not notation.is_path(c.schedule) and _counts_active(c),
)
_FEWER_ACTIVE = Applies(
    "fraction-train or active-nodes, unless it is a file or your own function",
    lambda c: (
        c.fraction_train < 1
        or c.active_nodes
        or c.schedule.partition("(")[0] not in schedules.SCHEDULES
    ),
)


_ON_DEVICES = Applies("a run with --federation", lambda c: c.federation)
_INTERNAL = (Flag.INTERNAL, SetBySweep("thinwire sets it"))


def _name(text: str) -> str:
    if not re.fullmatch(NAME_PATTERN, text.lower()):
        raise ValueError(f"should be up to 40 letters, digits, - and _, not {text!r}")
    return text.lower()


def _counts_active(config: Any) -> bool:
    """A centralized server takes as many steps as the active nodes would together."""
    return not config.pools_samples or bool(config.local_steps or config.learning_rate_decay_steps)


class Section(BaseModel):
    """Settings of one topic. The first line of the docstring is its heading."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        alias_generator=lambda name: name.replace("_", "-"),
        use_attribute_docstrings=True,
    )

    @pydantic.field_validator("*", mode="before")
    @classmethod
    def _tidied(cls, value: Any, info: pydantic.ValidationInfo) -> Any:
        """Drop the spaces around a text, and read a choice in any case."""
        if not isinstance(value, str):
            return value
        is_choice = get_origin(cls.model_fields[str(info.field_name)].annotation) is Literal
        return value.strip().lower() if is_choice else value.strip()


class Rounds(Section):
    """Rounds.

    See [strategies](strategies.md).
    """

    strategy: Annotated[str, parsed_by(_strategy)] = "fedavg"
    """`fedavg`, `parameter-server`, `consensus`, `centralized` or `local`."""
    num_server_rounds: Annotated[PositiveCount, Flag.CHANGEABLE] = 30
    """The most rounds to run."""
    seed: Annotated[Count, Flag.INCIDENTAL, SetBySweep("list them under seeds")] = 0
    """Decides the partition, initial model, schedule, batches, dropout and rounding noise."""
    fraction_train: Annotated[PositiveShare, _ACTIVE_COUNT] = 1.0
    """The share of nodes that train in a round, rounded, and at least one."""
    active_nodes: Annotated[Count, Replaces("fraction-train"), _ACTIVE_COUNT] = 0
    """Above 0, the number of nodes that train in a round, instead of `fraction-train`."""
    schedule: Annotated[
        str, parsed_by(partial(_named, schedules.parse)), _NODES_TRAIN, _FEWER_ACTIVE
    ] = "random"
    """Which nodes train: `random`, `window`, `round-robin`, a file or your own function."""
    aggregation: Annotated[str, parsed_by(aggregations.parse), _NEEDS_AGGREGATION] = "mean"
    """`mean`, `median` or `trimmed-mean(fraction=0.2)`."""
    server_optimizer: Annotated[str, parsed_by(server_optimizers.parse), _NEEDS_AGGREGATION] = (
        "none"
    )
    """`none`, `momentum(…)`, `adam(…)` or `yogi(…)`: see
    [server optimizers](strategies.md#server-optimizers).
    """
    round_timeout: Annotated[PositiveAmount, Flag.CHANGEABLE, Flag.INCIDENTAL] = 3600.0
    """The deadline of a round: real seconds to wait for a reply. A federation's default is 600."""
    quorum: Annotated[
        PositiveCount,
        Flag.CHANGEABLE,
        Applies(
            "a server that aggregates in synchronous rounds, or devices",
            lambda c: c.federation or (c.strategy_class.aggregates and not c.asynchronous),
        ),
    ] = 1
    """A synchronous round with fewer usable replies changes nothing. On devices, every strategy
    also starts with so many, and waits while fewer are connected.
    """
    join_timeout: Annotated[Amount, Flag.CHANGEABLE, Flag.INCIDENTAL] = 0.0
    """Real seconds to wait for all nodes at the start, or on devices for a quorum; 0 is
    `round-timeout`. A federation's default is 300.
    """


class ParameterServer(Section):
    """The parameter server.

    These need [`strategy=parameter-server`](strategies.md#the-step). Those below `asynchronous`
    need that too.
    """

    server_step: Annotated[
        Literal["auto"] | float,
        number_or(("auto",), "a number above 0", lambda x: 0 < x < 1e6),
        _PARAMETER_SERVER,
    ] = "auto"
    """The step μ. `auto` moves as far as FedAvg does."""
    hand_over: Annotated[
        bool,
        _strategies(lambda cls: cls.node_targets and (cls.aggregates or cls.has_peers), Needs),
        Needs("a target-loss", lambda c: c.target_loss),
    ] = False
    """The first node to reach `target-loss` hands its model to the rest, also in a consensus."""
    asynchronous: Annotated[bool, _PARAMETER_SERVER] = False
    """Apply updates as they arrive. A round is then one step of the server."""
    buffer_size: Annotated[PositiveCount, _NEEDS_ASYNCHRONOUS] = 1
    """The updates in a step."""
    staleness_discount: Annotated[str, parsed_by(staleness.parse), _NEEDS_ASYNCHRONOUS] = (
        "polynomial(a=0.5)"
    )
    """The weight of an old update: `polynomial(a)`, `hinge(a, b)`, `constant` or your function."""
    max_staleness: Annotated[
        Literal["auto", "none"] | float,
        number_or(("auto", "none"), "a whole number from 0", lambda x: x >= 0 and x.is_integer()),
        _NEEDS_ASYNCHRONOUS,
    ] = "auto"
    """Drop an update that is more steps old than this. `none` drops none."""
    balance_speeds: Annotated[bool, _ASYNCHRONOUS] = True
    """Weigh each node by its data, and not by how often it sends. `false` is plain FedBuff."""
    delay_compensation: Annotated[
        Literal["off"] | float,
        number_or(("off",), "a strength from 0, such as 0.3", lambda x: 0 <= x < 1e38),
        BeforeValidator(switch),
        _NEEDS_ASYNCHRONOUS,
    ] = "off"
    """λ of DC-QSGD. Any number, even 0, selects its exchange."""
    mirror_megabytes: Annotated[Amount, _ASYNCHRONOUS] = 1000.0
    """The most memory for the server's copies of the nodes' models. The rest go to disk."""
    arrival_order: Annotated[Literal["auto", "virtual", "real"], _ASYNCHRONOUS] = "auto"
    """`virtual`, by the simulated clock, or `real`. `auto` is `real` on deployed nodes."""


class Consensus(Section):
    """Consensus.

    These are for [`strategy=consensus`](consensus.md).
    """

    topology: Annotated[str, parsed_by(partial(_named, topologies.parse)), _USED_WITH_PEERS] = (
        "ring"
    )
    """A [named graph](consensus.md#topologies), a file or your own function."""
    mixing: Annotated[Literal["mean", "data-size", "metropolis"], _USED_WITH_PEERS] = "mean"
    """`mean`, `data-size` or `metropolis`."""
    consensus_step: Annotated[Share, _USED_WITH_PEERS] = 1.0
    """The share of the way to the mix that a node goes."""
    max_lag: Annotated[Count, Field(lt=2**31), _USED_WITH_PEERS] = 0
    """How many rounds old a mixed model may be."""
    max_copies: Annotated[Count, _PEERS] = 16
    """How many other nodes' models a node keeps, unless it has more neighbours."""
    gradient_exchange: Annotated[GradientExchange, BeforeValidator(switch), _USED_WITH_PEERS] = (
        "off"
    )
    """CFA-GE: `on`, `four-stage` or `two-stage`."""
    gradient_step: Annotated[
        Listed,
        parsed_by(per_node.fixed_numbers),
        _USED_WITH_PEERS,
        Applies("gradient-exchange", lambda c: c.gradient_exchange != "off"),
    ] = "0.1"
    """μ of CFA-GE: a number, or one for each trainable array."""
    gradient_smoothing: Annotated[
        PositiveShare,
        _USED_WITH_PEERS,
        Applies(
            "gradient-exchange=on or two-stage",
            lambda c: c.gradient_exchange in ("on", "two-stage"),
        ),
    ] = 0.99
    """ρ of CFA-GE, the weight of the new gradient."""
    link_loss: Annotated[Share, _USED_WITH_PEERS] = 0.0
    """The chance that a link is down for a round."""
    message_loss: Annotated[Share, _USED_WITH_PEERS] = 0.0
    """The chance that a packet is lost."""
    peer_links: Annotated[Literal["auto", "direct", "relay"], _USED_WITH_PEERS] = "auto"
    """`direct` or `relay`. `auto` is `direct` in a federation that has its devices' addresses."""


class Faults(Section):
    """Faults.

    See [faults](strategies.md#faults-for-experiments).
    """

    drop_out_rate: Annotated[Amount, Field(lt=1), _NEEDS_NODES_TO_TRAIN] = 0.0
    """The chance that a node delivers nothing."""
    delayed_nodes: Annotated[
        Count,
        _NEEDS_AGGREGATION,
        Needs("synchronous rounds (otherwise give node-speeds)", lambda c: not c.asynchronous),
    ] = 0
    """How many nodes deliver late."""
    delay_rounds: Annotated[PositiveCount, Applies("delayed-nodes", lambda c: c.delayed_nodes)] = 1
    """By how many rounds they are late."""
    noisy_nodes: Annotated[Count, Flag.DEALING] = 0
    """How many nodes train on random labels."""
    bad_nodes: Annotated[Count, _NEEDS_NODES_TO_TRAIN] = 0
    """How many nodes send untrained models."""
    bad_examples: Annotated[
        Count, Field(le=MAX_EXAMPLES), Applies("bad-nodes", lambda c: c.bad_nodes)
    ] = 0
    """The examples that each bad node claims; 0 is the size of its shard."""


class TimeAndEnergy(Section):
    """Simulated time and energy.

    See [time and energy](time-and-energy.md).
    """

    node_speeds: Annotated[Listed, parsed_by(per_node.numbers), _NODES_TRAIN] = "1"
    """A number, a list such as `1,1,0.1`, or `lognormal(sigma=1)`."""
    speed_jitter: Annotated[Amount, Field(le=10), _NODES_TRAIN] = 0.0
    """The σ of a log-normal factor on each training time."""
    seconds_per_example: Annotated[Amount, Field(le=1e9)] = 0.01
    """What training on one example takes at speed 1."""
    server_speed: Annotated[
        Amount, Field(ge=per_node.SMALLEST), _strategies(lambda cls: cls.pools_samples)
    ] = 100.0
    """The speed of a `centralized` server."""
    link_profile: Annotated[Listed, parsed_by(per_node.profiles), _NODES_SEND] = "fibre"
    """`fibre`, `dsl`, `3g`, `2g`, `lte-m`, `nb-iot`, `lora`, or a list of them."""
    uplink_rate: Annotated[Listed, parsed_by(_or_auto), _NODES_SEND] = "auto"
    """Bits a second, written as `node-speeds` is. `auto` is the profile's."""
    downlink_rate: Annotated[Listed, parsed_by(_or_auto), _AGGREGATES] = "auto"
    """As `uplink-rate`, towards the node."""
    latency: Annotated[Listed, parsed_by(partial(_or_auto, least=0)), _NODES_SEND] = "auto"
    """Seconds for one way, written as `uplink-rate` is."""
    device_joules: Annotated[Amount, _NODES_TRAIN] = Energy.device_joules
    """The energy of one local training."""
    server_joules: Annotated[Amount, _SERVER_MODEL] = Energy.server_joules
    """The energy of one round of training in a data centre."""
    averaging_share: Annotated[Share, _AGGREGATES] = Energy.averaging_share
    """The share of `server-joules` that a server's step costs."""
    pue: Annotated[Amount, Field(ge=1), _or_without_sidelink(_SERVER_MODEL)] = Energy.pue
    """The data centre's power usage effectiveness."""
    uplink_bits_per_joule: Annotated[PositiveAmount, _or_without_sidelink(_SERVER_MODEL)] = (
        Energy.uplink_bits_per_joule
    )
    """From a device to the server."""
    downlink_bits_per_joule: Annotated[PositiveAmount, _or_without_sidelink(_AGGREGATES)] = (
        Energy.downlink_bits_per_joule
    )
    """From the server to a device."""
    sidelink_bits_per_joule: Annotated[
        Literal["none"] | float,
        number_or(("none",), "a number above 0", lambda x: 0 < x < 1e38),
        _PEERS,
    ] = 200_000.0
    """Between neighbours. With `none`, their bits go up and down."""
    device_carbon: Amount = Energy.device_carbon
    """kg CO₂e for a kWh at the devices."""
    server_carbon: Annotated[Amount, _or_without_sidelink(_SERVER_MODEL)] = Energy.server_carbon
    """kg CO₂e for a kWh at the server."""


class Data(Section):
    """Data.

    See [data and models](data.md).
    """

    dataset: Annotated[str, Field(min_length=1), Flag.DEALING, Flag.MOVABLE] = "digits"
    """`digits`, `cifar10`, `cifar100`, `mnist`, `fashion-mnist`, or a path."""
    task: Annotated[str, parsed_by(_task), Flag.DEALING] = "auto"
    """`auto`, `classification`, `multilabel`, `regression` or `reconstruction`: see
    [tasks](tasks.md).
    """
    test_dataset: Annotated[str, Flag.DEALING, Flag.MOVABLE, Replaces("test-fraction")] = ""
    """The test samples, in the form of `dataset`, for a data set that has none of its own."""
    test_fraction: Annotated[Amount, Field(gt=0, lt=1), Flag.DEALING] = TEST_FRACTION
    """Otherwise, the share of such a data set that is held out as the test set."""
    input_scaling: Annotated[ScalingName, Flag.DEALING] = "auto"
    """`auto`, `pixels` (divide by 255), `standard`, `channels` (each on its own) or `none`."""
    partition: Annotated[str, parsed_by(partitions.parse), Flag.DEALING] = "iid"
    """`iid`, `files`, `dirichlet(alpha=0.5)`, `classes(per_node=2)`, `blocks` or
    `groups(key=recording)`.
    """
    shards: Annotated[str, Flag.DEALING, Flag.MOVABLE, Replaces("partition")] = ""
    """Instead of `partition`: a folder of index shards."""
    shared_indices: Annotated[str, BeforeValidator(joined), Flag.DEALING] = ""
    """Index files, separated by commas, whose samples every node gets."""
    shared_per_class: Annotated[Count, Flag.DEALING] = 0
    """Give every node the same so many samples of each class."""
    rebalance: bool = False
    """Each round, train on equally many samples of each class."""
    augment: bool = False
    """Flip images, and change their brightness, hue and contrast."""


class Tables(Section):
    """Tables.

    See [tables and sensor logs](tables.md). Lists of columns have commas between the names.
    """

    target: Annotated[Columns, Flag.DEALING] = ""
    """The columns to predict."""
    features: Annotated[Columns, Flag.DEALING, Replaces("ignore")] = ""
    """The columns to predict from. By default, all others."""
    ignore: Annotated[Columns, Flag.DEALING] = ""
    """Instead of `features`: the columns to leave out."""
    window: Annotated[Literal["auto"] | int, BeforeValidator(_window), Flag.DEALING] = "auto"
    """The rows in one sample. `auto` is 24 with a `horizon` and `model=auto`, and otherwise 1."""
    stride: Annotated[PositiveCount, Flag.DEALING] = 1
    """The rows from the start of one training sample to that of the next."""
    horizon: Annotated[int | str, BeforeValidator(_horizon), Flag.DEALING] = 0
    """The target is so many rows after the window's last. Several are written as `1,2,6`."""
    sequence: Annotated[str, Flag.DEALING] = ""
    """The column that names each row's device or recording, where it is not evident, or `none`."""
    time: Annotated[Columns, Flag.DEALING] = ""
    """The column of times, where it is not evident, or `none`."""
    missing: Annotated[Listed, AfterValidator(_missing), Flag.DEALING] = "auto"
    """The values that mean "no reading": `auto`, `none`, or a list such as `-999,offline`."""


class Training(Section):
    """Local training."""

    model: Annotated[str, AfterValidator(choice.check_name)] = "auto"
    """A [built-in model](data.md#models), `module:function`, `FILE.keras`, a run folder, or on
    devices [`latest`](fleet.md#training-every-night).
    """
    local_epochs: Annotated[
        PositiveCount, Applies("local-steps=0", lambda c: not c.local_steps)
    ] = 1
    """Passes over the shard in a round. The last batch of each may be short."""
    local_steps: Count = 0
    """Above 0, so many full batches instead of epochs. 1 is FedSGD."""
    batch_size: PositiveCount = 32
    """A smaller shard is one batch."""
    loss: Annotated[str, parsed_by(losses.check_name)] = "auto"
    """`auto`, a Keras name, `quantile(q=0.9)` or `module:function`: see [losses](tasks.md#losses).
    """
    optimizer: Annotated[str, parsed_by(_optimizer)] = "auto"
    """[`auto`](tasks.md#optimizers), `sgd(momentum, nesterov, weight_decay)`, `adam(beta_1,
    beta_2, epsilon)`, `adamw(…, weight_decay)`, `rmsprop(rho, momentum, epsilon)` or
    `adagrad(initial_accumulator_value, epsilon)`. Options have Keras' meanings and defaults.
    """
    optimizer_state: Literal["fresh", "kept"] = "fresh"
    """`fresh` each round, or `kept` by each node."""
    learning_rate: Annotated[
        Literal["auto"] | float, number_or(("auto",), "a number from 0", lambda x: 0 <= x < 1e38)
    ] = "auto"
    """`auto` [follows the optimizer and the model](tasks.md#optimizers)."""
    learning_rate_decay: PositiveShare = 1.0
    """γ in η₀·γ^floor(step/T)."""
    learning_rate_decay_steps: Annotated[
        Count, Applies("a learning-rate-decay below 1", lambda c: c.learning_rate_decay < 1)
    ] = 0
    """T; 0 decays once a round. Steps count as if the node had trained in every round."""
    clip_norm: Amount = 0.0
    """Above 0, the largest norm of a gradient."""
    clip_mode: Annotated[
        Literal["tensor", "global"], Applies("a clip-norm", lambda c: c.clip_norm)
    ] = "tensor"
    """Clip each `tensor`, or the `global` norm of all."""
    class_weights: Literal["none", "balanced"] = "none"
    """`balanced` weighs each sample's loss so that all classes count equally."""
    proximal_mu: Annotated[Amount, _NODES_TRAIN] = 0.0
    """μ of FedProx: a node also minimizes (μ/2)·‖w − w₀‖², for the model w₀ that it starts from."""
    threads: Annotated[Count, Field(le=1024)] = 1
    """TensorFlow threads of each node; 0 is one for each core. It changes the last bits of results.
    """


class Compression(Section):
    """Compression.

    See [codecs](codecs.md).
    """

    compression: Annotated[_Codec, Field(min_length=1), _USED_WITH_CODECS] = "none"
    """The codec of both links. `auto` finds its own ratio, within any `auto(max_bytes=N)`."""
    uplink: Annotated[_Codec, _USED_WITH_CODECS] = ""
    """In place of `compression`, from nodes to the server or to their neighbours."""
    downlink: Annotated[_Codec, _strategies(lambda cls: cls.aggregates, UsedWith)] = ""
    """In place of `compression`, from the server to nodes."""
    error_feedback: Annotated[
        Literal["auto", "on", "off"] | float,
        number_or(("auto", "on", "off"), "a weight from 0 to 1", lambda x: 0 <= x <= 1),
        BeforeValidator(switch),
        _USED_WITH_CODECS,
        Applies("a codec", lambda c: {c.uplink, c.downlink} != {"none"}),
    ] = "auto"
    """`auto`, `on`, `off`, or a weight from 0 to 1, for both links."""
    record_rates: Annotated[bool, _AGGREGATES] = False
    """Also record the uplink's [ideal rates and distortion](codecs.md#ideal-rates-and-distortion).
    """

    def model_post_init(self, _context: Any) -> None:
        """Give each link that has no codec that of `compression`."""
        for key in LINKS:
            object.__setattr__(self, key, getattr(self, key) or self.compression)


class Privacy(Section):
    """Privacy.

    See [privacy](privacy.md).
    """

    privacy: Annotated[str, parsed_by(parse_privacy)] = "none"
    """`none`, or `dp-sgd(epsilon=8, delta=1e-5, clip=1)`, which protects each sample or row."""
    secure_aggregation: bool = False
    """The server learns only the sum of a round's updates. `uplink` must be `summable` or `none`.
    """


class Evaluation(Section):
    """Evaluation and stopping.

    Stopping never looks at the test set. Of a log, the newest training samples validate. Other data
    gives a random share, which scores too well if neighbouring samples are alike, as in a video.
    """

    evaluate_every: Count = 1
    """Score the model on the test set every so many rounds; 0 is never."""
    evaluate_last: PositiveCount = 1
    """So many rounds at the end are scored, whatever `evaluate-every` says."""
    node_evaluation: Annotated[
        str,
        BeforeValidator(_evaluations),
        UsedWith(
            "nodes that train, unless it is none", lambda c: not (c.pools_samples and c.evaluations)
        ),
    ] = "all"
    """`all`, `none`, or some of `self`, `shared`, `classes`: what a node
    [measures](data.md#evaluation-on-the-nodes) before it trains.
    """
    target_accuracy: Share = 0.0
    """Above 0, stop once validation accuracy (0 to 1) reaches it."""
    target_loss: Amount = 0.0
    """Above 0, stop once validation loss falls to it; for regression, that is the mean squared
    error in the target's units. Either target suffices. Under
    `parameter-server`, `consensus` and `local` it is [each node's
    target](strategies.md#stopping-at-a-target).
    """
    patience: Count = 0
    """Above 0, stop after more than so many rounds with no new best validation score."""
    validation_fraction: Annotated[
        Amount,
        Field(lt=1),
        Flag.DEALING,
        Applies(
            "a table's target, target-accuracy, target-loss or patience",
            lambda c: c.validates or c.target,
        ),
    ] = 0.1
    """The share of the training samples that is held out of every shard, to stop and to choose the
    [best round](tasks.md#the-model-that-is-saved).
    """


class Fleet(Section):
    """A fleet's models.

    See [a fleet that keeps learning](fleet.md).
    """

    name: Annotated[str, AfterValidator(_name), _ON_DEVICES] = "default"
    """Which of a federation's models the run trains."""
    history: Annotated[Listed, parsed_by(History.parse), _ON_DEVICES] = "all"
    """The newest part of its log that a device trains on: `90d`, `12h`, or a number of rows."""
    personal_epochs: Annotated[
        Count,
        Field(le=10_000),
        _SERVER_MODEL,
        Needs("devices, in a private run", lambda c: c.federation or c.privacy == "none"),
    ] = 0
    """Above 0, each node then fine-tunes a copy for itself, and uses it if it is better there."""
    example: Annotated[str, Field(pattern="^[0-9a-f]*$"), *_INTERNAL] = ""
    """The folder of the model's own example. Without one, it has the federation's."""
    start_version: Annotated[Count, *_INTERNAL] = 0
    """The version that the run goes on from."""
    start_model: Annotated[str, *_INTERNAL] = ""
    """The setting `model` of that version."""


class Files(Section):
    """Files and machines."""

    output_dir: Annotated[
        str,
        Flag.CHANGEABLE,
        Flag.INCIDENTAL,
        Flag.UNREPORTED,
        Flag.OF_ONE_START,
        SetBySweep("each run gets a folder of its own"),
    ] = ""
    """The [run folder](formats.md); `--out` sets it. By default, a new one under `runs/`."""
    base_dir: Annotated[
        str, Flag.OF_ONE_START, Flag.CHANGEABLE, Flag.INCIDENTAL, Flag.UNREPORTED
    ] = ""
    """Where relative paths and your modules are looked up. By default, the working directory."""
    label: Annotated[
        str, Field(max_length=200), Flag.CHANGEABLE, Flag.INCIDENTAL, Flag.UNREPORTED
    ] = ""
    """The run's name in tables and figures. By default, the settings that set it apart."""
    tensorboard: Annotated[bool, Flag.CHANGEABLE, Flag.INCIDENTAL] = False
    """Also write each round's figures as TensorBoard events, in the run folder's `tensorboard/`.
    """
    resume: Annotated[
        bool,
        Flag.CHANGEABLE,
        Flag.INCIDENTAL,
        Flag.OF_ONE_START,
        SetBySweep("runs are resumed by themselves"),
        Needs("the run's folder as output-dir", lambda c: c.output_dir),
    ] = False
    """Go on with the run in `output-dir`; `--resume` sets both. See
    [resuming](running.md#resuming).
    """
    checkpoint_share: Annotated[Share, Flag.CHANGEABLE, Flag.INCIDENTAL] = 0.1
    """The share of a run's time that checkpoints may take. 0 saves none, and 1 saves after every
    round.
    """
    engine: Annotated[
        Literal["auto", "local", "flower"],
        Flag.CHANGEABLE,
        Flag.INCIDENTAL,
        Flag.OF_ONE_START,
        Flag.UNREPORTED,
        Needs(
            "the value flower or auto with a ray-address or a federation",
            lambda c: c.engine != "local" or not (c.ray_address or c.federation),
        ),
    ] = "auto"
    """The [engine](running.md#engines); `--engine` sets it. `auto` is `local` on one machine."""
    federation: Annotated[str, Flag.MOVABLE, Flag.OF_ONE_START] = ""
    """The server's folder of a [federation](deployment.md); `--federation` sets it."""
    ray_address: Annotated[
        str,
        Flag.CHANGEABLE,
        Flag.INCIDENTAL,
        Flag.OF_ONE_START,
        Needs("a run without a federation", lambda c: not c.federation),
    ] = ""
    """Simulate on this [Ray cluster](running.md#a-ray-cluster), such as `auto` or `10.0.0.1:6379`.
    """
    pooled_range: Annotated[str, *_INTERNAL] = ""
    """The scale of a run on devices, if some have readings far outside the federation's example."""
    launcher_dir: Annotated[str, *_INTERNAL] = ""
    """The temporary folder through which a run reaches the process that started it, which sets it.
    """
