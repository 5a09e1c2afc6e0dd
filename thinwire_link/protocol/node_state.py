"""What a node's end of a link keeps in `context.state`, as Flower's records."""

from typing import Any, cast

from flwr.app import ArrayRecord, ConfigRecord, MetricRecord, RecordDict

from thinwire_link.protocol.damping import Damper
from thinwire_link.protocol.feedback import Residual

SHARED_MODEL = "link.model"
RESIDUAL = "link.residual"
_ARRAYS = (RESIDUAL, "link.curvature", "link.last")
_NUMBERS = "link.numbers"
_DATA = "link.bytes"
_DAMPER = ("gain", "level", "lowest", "push", "pull", "watched")


def numbers(state: RecordDict) -> MetricRecord:
    """Return the record of numbers, to read or change."""
    if _NUMBERS not in state:
        state[_NUMBERS] = MetricRecord()
    return state.metric_records[_NUMBERS]


def number(state: RecordDict, key: str) -> float:
    """Return one of them."""
    return cast(float, numbers(state)[key])


def data(state: RecordDict, key: str) -> bytes:
    """Return the bytes that were kept under a key, or none."""
    return cast(bytes, state.config_records.get(_DATA, ConfigRecord()).get(key, b""))


def keep_data(state: RecordDict, **values: bytes) -> None:
    """Keep bytes under their keys."""
    state[_DATA] = ConfigRecord({**state.config_records.get(_DATA, {}), **values})


def residual(state: RecordDict) -> Residual:
    """Return the uplink's residual."""
    owed, curvature, last = (
        state.array_records.get(key, ArrayRecord()).to_numpy_ndarrays() for key in _ARRAYS
    )
    kept: dict[str, Any] = dict(numbers(state))
    damper = Damper(**{key: kept[key] for key in _DAMPER if key in kept}, last=last)
    return Residual(owed, kept.get("weight", 1.0), curvature, damper)


def keep_residual(state: RecordDict, new: Residual) -> None:
    """Replace the uplink's residual."""
    for key, arrays in zip(_ARRAYS, (new.owed, new.curvature, new.damper.last), strict=True):
        if arrays:
            state[key] = ArrayRecord(arrays)
        else:
            state.pop(key, None)
    numbers(state).update({key: getattr(new.damper, key) for key in _DAMPER}, weight=new.weight)
