import numpy as np
import pytest

from tests.link.fuzz import DECODERS, decode


@pytest.mark.parametrize("name", DECODERS)
def test_a_decoder_accepts_the_fuzzers_start_and_survives_its_mutations(name, rng):
    decoder, sound = DECODERS[name]
    decoder(sound)
    for _ in range(12):
        forged = np.frombuffer(sound, np.uint8).copy()
        forged[rng.integers(forged.size, size=3)] = rng.choice([0, 1, 127, 128, 255], 3)
        decode(name, forged.tobytes())
