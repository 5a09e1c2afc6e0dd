"""Runs an untrusted LiteRT graph of built-in operations on arrays."""

import math
import struct
from collections.abc import Sequence

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from numpy.typing import NDArray

from clients import silence
from thinwire_link.common.errors import InputError, one_line

MOST_TENSOR_BYTES = 1 << 31
"""Of all tensors of a graph together. Few of them exist at the same time."""


class Graph:
    """A graph with fixed shapes, and without loops or operations of its own."""

    def __init__(self, content: bytes, threads: int = 1) -> None:
        try:
            _check(schema.Model.GetRootAs(content))
            with silence():
                self._interpreter = Interpreter(model_content=content, num_threads=threads or None)
                self._interpreter.allocate_tensors()
        except (ValueError, RuntimeError, TypeError, struct.error) as error:
            raise InputError(
                f"the model's graph is unusable: {one_line(str(error), 200)}"
            ) from None
        inputs = self._interpreter.get_input_details()
        self.shapes = [tuple(each["shape"].tolist()) for each in inputs]
        """Of the inputs."""
        self._inputs = [self._interpreter.tensor(each["index"]) for each in inputs]
        self._outputs = [each["index"] for each in self._interpreter.get_output_details()]

    def __call__(self, inputs: Sequence[NDArray]) -> list[NDArray]:
        """Return the outputs."""
        for tensor, values in zip(self._inputs, inputs, strict=True):
            tensor()[...] = values
        self._interpreter.invoke()
        return [np.asarray(self._interpreter.get_tensor(index)) for index in self._outputs]


def _check(model: schema.Model) -> None:
    codes = (model.OperatorCodes(n).BuiltinCode() for n in range(model.OperatorCodesLength()))
    operations = schema.BuiltinOperator
    forbidden = {operations.CUSTOM, operations.WHILE, operations.IF, operations.CALL_ONCE}
    if model.SubgraphsLength() != 1 or forbidden.intersection(codes):
        raise ValueError("it has a loop, or an operation that is not built in")
    graph = model.Subgraphs(0)
    tensors = map(graph.Tensors, range(graph.TensorsLength()))
    sizes = (math.prod(map(tensor.Shape, range(tensor.ShapeLength()))) for tensor in tensors)
    if 4 * sum(map(abs, sizes)) > MOST_TENSOR_BYTES:
        raise ValueError(f"its tensors have over {MOST_TENSOR_BYTES >> 30} GB; lower batch-size")
