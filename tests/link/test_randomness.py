import itertools

from thinwire_link.common.randomness import derive_seed


def test_the_seed_is_the_start_of_a_sha256():
    # printf 0/uplink/1/2 | sha256sum
    assert (
        derive_seed(0, "uplink", 1, 2)
        == int.from_bytes(bytes.fromhex("728874d35e1c82ca"), "little") >> 1
    )


def test_every_part_matters():
    keys = list(itertools.product([0, 1, 11], ["a", "b"], [0, 1, 11], [0, 1, 11]))
    assert len({derive_seed(*key) for key in keys}) == len(keys)
