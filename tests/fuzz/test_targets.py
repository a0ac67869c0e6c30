"""The fuzzing targets, on a few hundred seeded mutations."""

import random

import pytest

from fuzz.targets import TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_a_parser_accepts_or_refuses_mutated_input_cleanly(name):
    rng, target = random.Random(name), TARGETS[name]
    for seed in target.seeds:
        target(seed)
        for _ in range(300 // len(target.seeds)):
            data, at, other = bytearray(seed), rng.randrange(len(seed)), rng.randrange(len(seed))
            data[at : at + rng.randrange(4)] = rng.choice([rng.randbytes(1), seed[other:][:5]])
            target(bytes(data))
