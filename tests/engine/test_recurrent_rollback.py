"""A recurrent state goes back to its own snapshot, whatever else was in the batch."""

import itertools

import pytest
from support.probe import random_tokens, relative_error

from llamahybrid import DraftConfig, llama_cpp


@pytest.mark.parametrize("lengths", [(4, 1, 1), (3, 2, 2)])
def test_drafts_of_unequal_lengths_are_taken_back_each_to_its_own_state(lengths, load):
    runner = load("mtp", n_parallel=3, draft=DraftConfig(n_max=3))._engine.runner
    texts = [random_tokens(20, seed) for seed in range(3)]

    def part(sequence, start, end):
        return [(texts[sequence][at], sequence, at, True) for at in range(start, end)]

    def next_logits(sequence):
        runner.decode(part(sequence, 11, 12))
        return runner.logits(0).copy()

    expected = []
    for sequence in range(3):
        runner.decode(part(sequence, 0, 11))
        expected.append(next_logits(sequence))
    for order in itertools.permutations(range(3)):
        llama_cpp.llama_memory_clear(runner.memory, True)
        for sequence in order:  # which gives them their cells
            runner.decode(part(sequence, 0, 10))
        parts = (part(sequence, 10, 10 + length) for sequence, length in enumerate(lengths))
        runner.decode([*itertools.chain(*parts)])
        for sequence in range(3):
            assert llama_cpp.llama_memory_seq_rm(runner.memory, sequence, 11, -1)
        for sequence in range(3):
            assert relative_error(next_logits(sequence), expected[sequence]) < 1e-4, order
