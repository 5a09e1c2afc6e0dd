import itertools

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from scipy import io, sparse

from strategies.consensus.graphs import topologies
from strategies.consensus.graphs.network import Network
from tests.support import shared_data
from thinwire_link.common.errors import InputError

LINE = np.array([[0, 1, 0, 0], [1, 0, 1, 0], [0, 1, 0, 1], [0, 0, 1, 0]])
HEARD = [[1], [0, 2], [1, 3], [2]]


def network(text, nodes, **options):
    return Network(topologies.parse(str(text)), nodes, **options)


def heard(text, nodes, number=1, active=None, **options):
    graph = network(text, nodes, **options).graph(number, active or range(nodes))
    return [sorted(graph.pred[node]) for node in range(nodes)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("ring", [[1, 3], [0, 2], [1, 3], [0, 2]]),
        ("directed-ring", [[3], [0], [1], [2]]),
        ("line", HEARD),
        ("complete", [[1, 2], [0, 2], [0, 1]]),
        ("star", [[1, 2, 3], [0], [0], [0]]),
        ("grid", [[1, 3], [0, 2, 4], [1], [0, 4], [1, 3]]),
        ("grid(columns=1)", HEARD),
        ("geometric(radius=2)", [[1, 2], [0, 2], [0, 1]]),
        ("tests.own:pairs", [[1], [0], [3], [2]]),
    ],
)
def test_by_hand(text, expected):
    assert heard(text, len(expected)) == expected


@pytest.mark.parametrize("name", sorted(set(topologies.TOPOLOGIES) - {"regular"}))
def test_a_single_node_hears_nobody(name):
    assert heard(name, 1) == [[]]


def test_a_random_graph_is_fixed_by_the_seed():
    first = heard("regular(degree=3)", 10)
    assert first == heard("regular(degree=3)", 10, 7) != heard("regular(degree=3)", 10, seed=1)
    assert {len(neighbours) for neighbours in first} == {3}
    with pytest.raises(InputError, match="topology: 5 nodes cannot have 3 links each"):
        heard("regular(degree=3)", 5)


def test_random_neighbours_are_other_active_nodes_and_change():
    active = [1, 2, 5, 6, 8]
    first, second = (heard("random(neighbors=2)", 9, number, active) for number in (1, 2))
    assert first != second
    for node, neighbours in enumerate(first):
        assert len(set(neighbours) & (set(active) - {node})) == (2 if node in active else 0)
    assert heard("random(neighbors=2)", 3, active=[1]) == [[]] * 3


def test_links_go_down_both_ways_at_their_rate():
    graph = network("complete", 40, link_loss=0.25).graph(1, range(40))
    assert nx.reciprocity(graph) == 1
    assert nx.density(graph) == pytest.approx(0.75, abs=0.05)


def test_the_survey_finds_parts_that_never_connect():
    assert network("tests.own:pairs", 4).survey(9).groups == [[0, 1], [2, 3]]
    assert len(network("random(neighbors=1)", 6).survey(50).groups) == 1
    assert not network("directed-ring", 3).survey(1).mutual


def test_the_real_time_varying_graph():
    path = shared_data("vGraph.mat")
    stack, real = io.loadmat(path)["graph"], network(path, 5)
    for number in (1, 50, 111, 112):
        matrix = nx.to_numpy_array(real.graph(number, range(5)), nodelist=range(5))
        assert (matrix == stack[:, :, (number - 1) % 111]).all()
    survey = real.survey(500)
    assert (len(survey.groups), survey.mutual) == (1, True)
    with pytest.raises(InputError, match=r"vGraph\.mat is a matrix for 5 nodes; the run has 10"):
        heard(path, 10)


@pytest.mark.parametrize(
    "text",
    [
        "0 1\n1 2\n2 3\n",
        ",,\n,1,2\n,0,1\n,2,3\n",
        "\ufeffsource;target\r\n1;2\r\n2;3\r\n3;4\r\n;\r\n",
        "# a line\n0 1 {}\n1 2 {'weight': 2}\n2 3 {}",
        "from,to,weight\n0,1,0.5\n1,2,1\n2,3,2\n",
        "0\t1\t1\n1\t2\t1\n2\t3\t1\n0\t3\t0\n",
        "0,1,0,0\n1,0,1,0\n0,1,0,1\n0,0,1,0\n",
        "1;0,5;0;0\n0,5;1;0,5;0\n0;0,5;1;0,5\n0;0;0,5;1\n",
        "0,1,wifi\n1,2,\n2,3,a; b\n",
        "0 1 slow link\n1 2 room 12\n2 3 wifi\n",
        "id,from,to\n0,0,1\n1,1,2\n2,2,3\n",
        ",from,to\n0,0,1\n4,1,2\n5,2,3\n",
        "wifi,0,1\nlte,1,2\nlte,2,3\n",
        "from,to,weight,kind\n0,1,1,wifi\n1,2,1,lte\n2,3,1,lte\n",
        "0;1;0,5;wifi\n1;2;1;lte\n2;3;1;lte\n0;3;0;none\n",
        "weight,target,kind,source\n1,1,a,0\n2,2,a,1\n3,3,b,2\n0,0,b,3\n",
        "source,target,kind,weight\n0,1,a,1\n1,2,a,1\n2,3,b,2\n0,3,b,0\n",
        "sep=;\r\n0;1\r\n1;2\r\n2;3\r\n",
        "Links; second floor,\n,\nsource,target\n0,1\n1,2\n2,3\n",
        "A line, of 4 nodes\n0 1 0 0\n1 0 1 0\n0 1 0 1\n0 0 1 0\n",
        "My graph\n" + pd.DataFrame(LINE).to_csv(),
        pd.DataFrame(LINE).to_csv(),
        pd.DataFrame(LINE).to_csv(index=False),
        pd.DataFrame(LINE == 1, list("abcd"), list("abcd")).to_csv(index_label="node"),
        pd.DataFrame(LINE, columns=list("abcd")).to_csv(index=False),
    ],
)
def test_text_as_people_save_it(text, tmp_path):
    (path := tmp_path / "graph.csv").write_text(text, encoding="utf-8", newline="")
    assert heard(path, 4) == HEARD


@pytest.mark.parametrize(
    ("others", "refused"),
    [
        ({"active": ["yes", "no", "yes"]}, "no"),
        ({"weight": [1, 2, 1], "active": ["yes", "no", "yes"]}, "no"),
        ({"weight": [1, 2, 1], "active": [True, False, True]}, "False"),
        ({"weight": [1, 2, 1], "kind": ["a", "b", "a"]}, None),
        ({"weight": [1, 2, 1], "loss": [0, 5, 0]}, None),
    ],
)
def test_the_order_of_named_columns_does_not_matter(others, refused, tmp_path):
    edges, path = (
        pd.DataFrame({"source": [0, 1, 2], "target": [1, 2, 3], **others}),
        tmp_path / "g.csv",
    )
    for order in itertools.permutations(edges):
        edges[list(order)].to_csv(path, index=False)
        if refused:
            with pytest.raises(InputError, match=f"line 3, .*'{refused}' may mean no link"):
                heard(path, 4)
        else:
            assert heard(path, 4) == HEARD


def test_arrays_as_people_save_them(tmp_path):
    np.save(tmp_path / "a.npy", LINE.astype(bool))
    np.save(tmp_path / "b.npy", [0 * LINE, LINE])
    io.savemat(tmp_path / "c.mat", {"A": sparse.csc_matrix(LINE.astype(float))})
    assert [heard(tmp_path / name, 4, 2) for name in ("a.npy", "b.npy", "c.mat")] == [HEARD] * 3


def test_a_row_lists_whom_its_node_hears(tmp_path):
    np.savetxt(path := tmp_path / "graph.txt", [[0, 1, 1], [0, 0, 0], [0, 1, 0]])
    assert heard(path, 3) == [[1, 2], [], [1]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no table"),
        ("0 1\n1 x", "line 2, column 2: 'x' is not a number"),
        ("0 1\n#N/A 2\n2 3", "line 2, column 1: '#N/A' is not a number"),
        ("0,1,a,1\n1,2,b,0\n2,3,c,1", "line 2, column 4: '0' may mean no link"),
        ("0,1,yes\n1,2,no\n2,3,yes", "line 2, column 3: 'no' may mean no link"),
        ("yes,0,1\nno,1,2\nyes,2,3", "line 2, column 1: 'no' may mean no link"),
        ("up,from,to\n1,0,1\n0,1,2\n1,2,3", "line 3, column 1: '0' may mean no link"),
        ("0,1,1\n1,2,x\n2,3,1", "line 2, column 3: 'x' is not a number"),
        (",1,0,0\n1,0,1,0\n0,1,0,1\n0,0,1,0", "line 1, column 1: '' is not a number"),
        ("x 1\n0 1\n1 2\n2 3", "line 1, column 1: 'x' is not a number"),
        ("from,to\nann,bob\nbob,cy", "line 2, column 1: 'ann' is not a number; nodes have"),
        ("0 1\n1 2 3", "line 2 has 3 numbers"),
        ("0 1\n1 2\n2 4", "links nodes 0 to 4, but the run has 4"),
        ("0 1\n1 2", "links nodes 0 to 2, but the run has 4"),
        ("0 1 1\n1 0 1\n1 1 0", "is a matrix for 3 nodes; the run has 4"),
        ("0 1 0 0\n1 0 1 0", "neither a square matrix nor a list of edges"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(text, message, tmp_path):
    (path := tmp_path / "graph.txt").write_text(text)
    with pytest.raises(InputError, match=f"graph.txt.*{message}"):
        heard(path, 4)
