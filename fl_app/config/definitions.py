"""Every setting, with its default, its check and its meaning. docs/settings.md is made of this."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
)

import thinwire_link
from clients.data.scaling import ScalingName
from clients.models import choice
from clients.shards import partitions
from clients.training import optimizers
from fl_app.config import per_node
from fl_app.config.types import (
    Amount,
    Count,
    Listed,
    PositiveAmount,
    PositiveCount,
    items,
    joined,
    number_or,
    parsed_by,
    switch,
)
from strategies import aggregation as aggregations
from strategies.asynchronous import staleness
from strategies.consensus.graphs import topologies
from strategies.consensus.strategy import GradientExchange
from strategies.scheduling import schedules
from strategies.simulated.energy import Energy
from strategies.updates import MAX_EXAMPLES
from thinwire_link.common import notation

EVALUATIONS = ("self", "shared", "classes")


def _evaluations(value: Any) -> str:
    text = str(joined(value)).lower()
    names = items({"true": "all", "on": "all", "false": "", "off": "", "none": ""}.get(text, text))
    if unknown := set(names) - {"all", *EVALUATIONS}:
        raise ValueError(f"should be all, none or some of {', '.join(EVALUATIONS)}, not {unknown}")
    return "all" if "all" in names else ",".join(names) or "none"


def _named(parse: Callable[[str], object], text: str) -> None:
    if not notation.is_path(text):  # A file is read once `base-dir` is known.
        parse(text)


def _or_auto(text: str, least: float = per_node.SMALLEST) -> None:
    if text != "auto":
        per_node.numbers(text, least=least)


CodecText = Annotated[str, parsed_by(thinwire_link.parse)]


class Section(BaseModel):
    """Settings of one topic. The first line of the docstring is its heading."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        str_strip_whitespace=True,
        alias_generator=lambda name: name.replace("_", "-"),
    )


class Rounds(Section):
    """Rounds.

    See [strategies](strategies.md).
    """

    strategy: Literal["fedavg", "parameter-server", "consensus", "centralized", "local"] = "fedavg"
    """`fedavg`, `parameter-server`, `consensus`, `centralized` or `local`."""
    num_server_rounds: PositiveCount = 30
    """The most rounds to run."""
    seed: Count = 0
    """Decides the partition, initial model, schedule, batches, dropout and rounding noise."""
    fraction_train: Annotated[Amount, Field(gt=0, le=1)] = 1.0
    """The share of nodes that train in a round, rounded, and at least one."""
    active_nodes: Count = 0
    """Above 0, their number, instead of `fraction-train`."""
    schedule: Annotated[str, parsed_by(partial(_named, schedules.parse))] = "random"
    """Which nodes those are: `random`, `window`, `round-robin`, a file or your own function."""
    aggregation: Annotated[str, parsed_by(aggregations.parse)] = "mean"
    """`mean`, `median` or `trimmed-mean(fraction=0.2)`."""
    round_timeout: PositiveAmount = 3600.0
    """The deadline of a round: real seconds to wait for a reply. A federation's default is 600."""
    quorum: PositiveCount = 1
    """A synchronous round with fewer usable replies changes nothing. On devices, every strategy
    also waits until so many are connected.
    """
    join_timeout: Amount = 0.0
    """Real seconds to wait for all nodes at the start, and later for a quorum; 0 is
    `round-timeout`. A federation's default is 300.
    """


class ParameterServer(Section):
    """The parameter server.

    These need `strategy=parameter-server`, and those from `buffer-size` on apply with
    `asynchronous=true`.
    """

    server_step: Annotated[
        Literal["auto"] | float, number_or(("auto",), "a number above 0", lambda x: 0 < x < 1e6)
    ] = "auto"
    """The step μ. `auto` moves as far as FedAvg does."""
    hand_over: bool = False
    """The first node to reach `target-loss` hands its model to the rest. Under `consensus` too."""
    asynchronous: bool = False
    """Apply updates as they arrive. A round is then one step of the server."""
    buffer_size: PositiveCount = 1
    """The updates in a step."""
    staleness_discount: Annotated[str, parsed_by(staleness.parse)] = "polynomial(a=0.5)"
    """Or `hinge(a, b)`, `constant`, or your own function."""
    max_staleness: Annotated[
        Literal["auto", "none"] | float,
        number_or(("auto", "none"), "a whole number from 0", lambda x: x >= 0 and x.is_integer()),
    ] = "auto"
    """Drop an update that is more steps old than this. `none` drops none."""
    balance_speeds: bool = True
    """Have each node count by its data, and not by how often it comes. `false` is plain FedBuff."""
    delay_compensation: Annotated[
        Literal["off"] | float,
        number_or(("off",), "a strength from 0, such as 0.3", lambda x: 0 <= x < 1e38),
        BeforeValidator(switch),
    ] = "off"
    """λ of DC-QSGD. Any number, even 0, selects its exchange."""
    mirror_megabytes: Amount = 1000.0
    """The most memory for the server's copies of the nodes' models. The rest go to disk."""
    arrival_order: Literal["auto", "virtual", "real"] = "auto"
    """`virtual`, by the simulated clock, or `real`. `auto` is `real` on deployed nodes."""


class Consensus(Section):
    """Consensus.

    See [consensus](consensus.md).
    """

    topology: Annotated[str, parsed_by(partial(_named, topologies.parse))] = "ring"
    """A [named graph](consensus.md#topologies), a file or your own function."""
    mixing: Literal["mean", "data-size", "metropolis"] = "mean"
    """`mean`, `data-size` or `metropolis`."""
    consensus_step: Annotated[Amount, Field(le=1)] = 1.0
    """The share of the way to the mix that a node goes."""
    max_lag: Annotated[Count, Field(lt=2**31)] = 0
    """How many rounds old a mixed model may be."""
    max_copies: Count = 16
    """How many other nodes' models a node keeps, unless it has more neighbours."""
    gradient_exchange: Annotated[GradientExchange, BeforeValidator(switch)] = "off"
    """CFA-GE: `on`, `four-stage` or `two-stage`."""
    gradient_step: Annotated[Listed, parsed_by(per_node.fixed_numbers)] = "0.1"
    """Its μ: a number, or one for each trainable array."""
    gradient_smoothing: Annotated[Amount, Field(gt=0, le=1)] = 0.99
    """Its ρ, the weight of the new gradient."""
    link_loss: Annotated[Amount, Field(le=1)] = 0.0
    """The chance that a link is down for a round."""
    message_loss: Annotated[Amount, Field(le=1)] = 0.0
    """The chance that a packet is lost."""
    peer_links: Literal["auto", "direct", "relay"] = "auto"
    """`direct` or `relay`. `auto` is `direct` in a federation that has its devices' addresses."""


class Faults(Section):
    """Faults.

    See [faults](strategies.md#faults-for-experiments).
    """

    drop_out_rate: Annotated[Amount, Field(lt=1)] = 0.0
    """The chance that a node delivers nothing."""
    delayed_nodes: Count = 0
    """How many nodes deliver late."""
    delay_rounds: PositiveCount = 1
    """By how many rounds."""
    noisy_nodes: Count = 0
    """How many nodes train on random labels."""
    bad_nodes: Count = 0
    """How many nodes send untrained models."""
    bad_examples: Annotated[Count, Field(le=MAX_EXAMPLES)] = 0
    """The examples that each of those claims; 0 is the size of its shard."""


class TimeAndEnergy(Section):
    """Simulated time and energy.

    See [time and energy](time-and-energy.md).
    """

    node_speeds: Annotated[Listed, parsed_by(per_node.numbers)] = "1"
    """A number, a list such as `1,1,0.1`, or `lognormal(sigma=1)`."""
    speed_jitter: Annotated[Amount, Field(le=10)] = 0.0
    """The σ of a log-normal factor on each training time."""
    seconds_per_example: Annotated[Amount, Field(le=1e9)] = 0.01
    """What training on one example takes at speed 1."""
    server_speed: Annotated[Amount, Field(ge=per_node.SMALLEST)] = 100.0
    """The speed of a `centralized` server."""
    link_profile: Annotated[Listed, parsed_by(per_node.profiles)] = "fibre"
    """`fibre`, `dsl`, `3g`, `2g`, `lte-m`, `nb-iot`, `lora`, or a list of them."""
    uplink_rate: Annotated[Listed, parsed_by(_or_auto)] = "auto"
    """Bits a second, written as `node-speeds` is. `auto` is the profile's."""
    downlink_rate: Annotated[Listed, parsed_by(_or_auto)] = "auto"
    """As `uplink-rate`, towards the node."""
    latency: Annotated[Listed, parsed_by(partial(_or_auto, least=0))] = "auto"
    """Seconds for one way, likewise."""
    device_joules: Amount = Energy.device_joules
    """One local training."""
    server_joules: Amount = Energy.server_joules
    """One round of training in a data centre."""
    averaging_share: Annotated[Amount, Field(le=1)] = Energy.averaging_share
    """The share of that which a server's step costs."""
    pue: Annotated[Amount, Field(ge=1)] = Energy.pue
    """The data centre's power usage effectiveness."""
    uplink_bits_per_joule: PositiveAmount = Energy.uplink_bits_per_joule
    """From a device to the server."""
    downlink_bits_per_joule: PositiveAmount = Energy.downlink_bits_per_joule
    """From the server to a device."""
    sidelink_bits_per_joule: Annotated[
        Literal["none"] | float, number_or(("none",), "a number above 0", lambda x: 0 < x < 1e38)
    ] = 200_000.0
    """Between neighbours. With `none`, their bits go up and down."""
    device_carbon: Amount = Energy.device_carbon
    """kg CO₂e for a kWh at the devices."""
    server_carbon: Amount = Energy.server_carbon
    """The same at the server."""


class Data(Section):
    """Data.

    See [data and models](data.md).
    """

    dataset: Annotated[str, Field(min_length=1)] = "digits"
    """`digits`, `cifar10`, `cifar100`, `mnist`, `fashion-mnist`, or a path."""
    input_scaling: ScalingName = "auto"
    """`auto`, `pixels` (divide by 255), `standard` or `none`."""
    partition: Annotated[str, parsed_by(partitions.parse)] = "iid"
    """`iid`, `dirichlet(alpha=0.5)`, `classes(per_node=2)`, `blocks` or `groups(key=recording)`."""
    shards: str = ""
    """Instead of `partition`: a folder of index shards."""
    shared_indices: Annotated[str, BeforeValidator(joined)] = ""
    """Index files, separated by commas, whose samples every node gets."""
    shared_per_class: Count = 0
    """Give every node the same so many samples of each class."""
    rebalance: bool = False
    """Each round, train on equally many samples of each class."""
    augment: bool = False
    """Flip images, and change their brightness, hue and contrast."""


class Training(Section):
    """Local training."""

    model: Annotated[str, AfterValidator(choice.check_name)] = "auto"
    """A [built-in model](data.md#models), or `module:function`."""
    local_epochs: PositiveCount = 1
    """Passes over the shard in a round. The last batch of each may be short."""
    local_steps: Count = 0
    """Above 0, so many full batches instead of epochs. 1 is FedSGD."""
    batch_size: PositiveCount = 32
    """A smaller shard is one batch."""
    optimizer: Annotated[str, parsed_by(optimizers.parse)] = "sgd"
    """`sgd(momentum, nesterov, weight_decay)`, `adam(beta_1, beta_2, epsilon)`, `adamw(…,
    weight_decay)`, `rmsprop(rho, momentum, epsilon)` or `adagrad(initial_accumulator_value,
    epsilon)`. Options have Keras' meanings and defaults, so `sgd` is plain.
    """
    optimizer_state: Literal["fresh", "kept"] = "fresh"
    """`fresh` each round, or `kept` by each node."""
    learning_rate: Annotated[
        Literal["auto"] | float, number_or(("auto",), "a number from 0", lambda x: 0 <= x < 1e38)
    ] = "auto"
    """0.05 for `sgd` and 0.001 for the others."""
    learning_rate_decay: Annotated[Amount, Field(gt=0, le=1)] = 1.0
    """γ in η₀·γ^floor(step/T)."""
    learning_rate_decay_steps: Count = 0
    """T; 0 decays once a round. Steps count as if the node had trained in every round."""
    clip_norm: Amount = 0.0
    """Above 0, the largest norm of a gradient."""
    clip_mode: Literal["tensor", "global"] = "tensor"
    """Clip each `tensor`, or the `global` norm of all."""
    threads: Annotated[Count, Field(le=1024)] = 1
    """TensorFlow threads of each node; 0 is one for each core. It changes the last bits of results.
    """


class Compression(Section):
    """Compression.

    See [codecs](codecs.md).
    """

    uplink: CodecText = "none"
    """The codec from nodes to the server, or to their neighbours."""
    downlink: CodecText = "none"
    """The codec from the server to nodes."""
    error_feedback: Annotated[
        Literal["auto", "on", "off"] | float,
        number_or(("auto", "on", "off"), "a weight from 0 to 1", lambda x: 0 <= x <= 1),
        BeforeValidator(switch),
    ] = "auto"
    """`auto`, `on`, `off`, or a weight from 0 to 1, for both links."""
    record_rates: bool = False
    """Also record the uplink's [ideal rates and distortion](codecs.md#ideal-rates-and-distortion).
    """


class Evaluation(Section):
    """Evaluation and stopping.

    Stopping never looks at the test set. Validation samples are drawn one by one, so where
    neighbouring samples are alike, as radar frames are, validation accuracy runs above test
    accuracy.
    """

    evaluate_every: Count = 1
    """Score the model on the test set every so many rounds; 0 is never."""
    evaluate_last: PositiveCount = 1
    """So many rounds at the end are scored, whatever `evaluate-every` says."""
    node_evaluation: Annotated[str, BeforeValidator(_evaluations)] = "all"
    """`all`, `none`, or some of `self`, `shared`, `classes`: what a node
    [measures](data.md#evaluation-on-the-nodes) before it trains.
    """
    target_accuracy: Annotated[Amount, Field(le=1)] = 0.0
    """Above 0, stop once validation accuracy (0 to 1) reaches it."""
    target_loss: Amount = 0.0
    """Above 0, stop once validation loss falls to it. Either target suffices. Under
    `parameter-server`, `consensus` and `local` it is [each node's
    target](strategies.md#stopping-at-a-target).
    """
    patience: Count = 0
    """Above 0, stop after more than so many rounds with no new best validation accuracy."""
    validation_fraction: Annotated[Amount, Field(gt=0, lt=1)] = 0.1
    """The share of each training class held out of every shard, only when one of the three rules is
    on.
    """


class Files(Section):
    """Files and machines."""

    output_dir: str = ""
    """The [run folder](formats.md); `--out` sets it. By default, a new one under `runs/`."""
    base_dir: str = ""
    """Where relative paths and your modules are looked up. By default, where you stand."""
    label: Annotated[str, Field(max_length=200)] = ""
    """The run's name in tables and figures. By default, the settings that set it apart."""
    resume: bool = False
    """Go on with the run in `output-dir`; `--resume` sets both. See
    [resuming](running.md#resuming).
    """
    checkpoint_share: Annotated[Amount, Field(le=1)] = 0.1
    """The share of a run's time that checkpoints may take. 0 saves none, and 1 saves after every
    round.
    """
    engine: Literal["auto", "local", "flower"] = "auto"
    """The [engine](running.md#engines); `--engine` sets it. `auto` is `local` on one machine."""
    federation: str = ""
    """The server's folder of a [federation](deployment.md); `--federation` sets it."""
    ray_address: str = ""
    """Simulate on this [Ray cluster](running.md#a-ray-cluster), such as `auto` or `10.0.0.1:6379`.
    """
    series: str = ""
    """A JSON list of configs, which are run one after the other. [Sweeps](sweeps.md) set it."""
    launcher_dir: str = ""
    """The temporary folder through which a run reaches the process that started it, which sets it.
    """


SECTIONS: tuple[type[Section], ...] = (
    Rounds,
    ParameterServer,
    Consensus,
    Faults,
    TimeAndEnergy,
    Data,
    Training,
    Compression,
    Evaluation,
    Files,
)
