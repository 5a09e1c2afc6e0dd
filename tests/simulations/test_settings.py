import pytest

from simulations.settings import gather, parse_overrides, read_file
from tests.support import ROOT
from thinwire_link.common.errors import InputError


def test_the_command_line_wins_over_a_file_as_windows_saves_it(tmp_path):
    file = tmp_path / "run.toml"
    file.write_bytes(b'\xef\xbb\xbfnodes = 3\r\nseed = 1\r\nbatch-size = 7\r\nshards = "old"\r\n')
    overrides = parse_overrides(["seed=2", "partition=dirichlet(alpha=0.1)", "dataset=2024"])
    config, nodes = gather(file, overrides, None)
    assert (nodes, config.seed, config.batch_size, config.dataset) == (3, 2, 7, "2024")
    assert (config.shards, config.partition) == ("", "dirichlet(alpha=0.1)")
    assert gather(file, overrides, 5)[1] == 5


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"dataset = digits", "run.toml: .*line 1.*straight quotes"),
        ("seed = 1".encode("utf-16"), "not UTF-8"),
        (b"nodes = 0", "nodes: should be a whole number"),
        (b"[run]\nseed = 1", "run: unknown key"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, content, message):
    (tmp_path / "run.toml").write_bytes(content)
    with pytest.raises(InputError, match=message):
        gather(tmp_path / "run.toml", {}, None)


@pytest.mark.parametrize("file", sorted((ROOT / "simulations" / "experiments").iterdir()), ids=str)
def test_the_experiment_files_are_valid(file):
    assert gather(file, {}, 10)[0].strategy == read_file(file).get("strategy", "fedavg")
