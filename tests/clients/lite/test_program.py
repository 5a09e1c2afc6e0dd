"""A program and its graphs come from another machine."""

import io
import zipfile

import flatbuffers
import pytest
from ai_edge_litert import schema_py_generated as schema

from clients.lite.graph import Graph
from clients.lite.program import MOST_BYTES, Array, Header, Program
from thinwire_link.common.errors import InputError

HEADER = Header(recipe="", arrays=[Array(shape=(2,), offset=0)])


def graph_of(shape, operation):
    """One operation on one tensor."""
    tensor = schema.TensorT()
    tensor.shape = shape
    code = schema.OperatorCodeT()
    code.builtinCode = operation
    code.deprecatedBuiltinCode = operation
    subgraph = schema.SubGraphT()
    subgraph.tensors = [tensor]
    model = schema.ModelT()
    model.subgraphs = [subgraph]
    model.operatorCodes = [code]
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def test_first_weights_are_their_stored_bits():
    program = Program.of(HEADER, {"first": bytes([0, 0, 0x80, 0x3F, 0, 0, 0, 0xC0])})
    assert program.first_weights()[0].tolist() == [1, -2]


def test_too_few_first_weights_are_refused():
    with pytest.raises(InputError, match="damaged"):
        Program.of(HEADER, {"first": bytes(5)}).first_weights()


def test_huge_weights_are_refused_before_they_are_made():
    with pytest.raises(InputError, match="over 256 MB of weights"):
        Program.of(Header(recipe="", arrays=[Array(shape=(2**30, 2**30), offset=0)]), {})


def test_a_part_that_unpacks_to_too_much_is_refused():
    program = Program.of(HEADER, {"step": bytes(MOST_BYTES + 1)})
    assert len(program.data) < 20_000
    with pytest.raises(InputError, match="over 16 MB"):
        program.part("step")


def test_only_deflate_is_unpacked_since_it_stops_at_the_limit():
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("header.json", HEADER.model_dump_json())
    with pytest.raises(InputError, match="damaged"):
        Program.read(data.getvalue())


def test_a_program_that_is_cut_anywhere_is_refused():
    data = Program.of(HEADER, {}).data
    for end in range(len(data)):
        with pytest.raises(InputError, match="damaged"):
            Program.read(data[:end])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (graph_of([2**20, 2**20], schema.BuiltinOperator.ADD), "over 2 GB"),
        (graph_of([1], schema.BuiltinOperator.WHILE), "a loop"),
        (graph_of([1], schema.BuiltinOperator.CUSTOM), "not built in"),
        (b"no graph", "unusable"),
    ],
    ids=["huge", "loop", "custom", "text"],
)
def test_a_graph_is_refused_before_it_is_loaded(content, cause):
    with pytest.raises(InputError, match=cause):
        Graph(content)
