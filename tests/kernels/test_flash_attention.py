"""Flash attention is the CPU's default, and states pass between contexts with and without it."""

import gzip
import pickle

import numpy as np
import pytest
from support import SAMPLES
from support.probe import Probe, random_tokens, relative_error
from support.processes import LLAMAHYBRID, complete, exchange, http_server
from support.scripted import GREEDY, NO_ENDING, Counter, text_of

from llamahybrid import Llama
from llamahybrid._native import llama

F16 = {"type_k": "f16", "type_v": "f16"}


@pytest.mark.parametrize(
    ("settings", "is_on"),
    [
        ({}, True),
        (F16, True),
        ({"type_v": "q8_0"}, True),
        ({"flash_attn": False}, False),
        ({"type_k": "f32", "type_v": "f32"}, False),
        ({"type_k": "q8_0"}, False),
    ],
)
def test_it_is_on_for_the_usual_kv_cache(settings, is_on, tiny):
    with Probe(tiny("qwen3moe"), watch="result_output", **settings) as llm:
        llm.decode([1, 2])
        assert any(op == "FLASH_ATTN_EXT" for _, op in llm.nodes) == is_on


def state_bytes(llm, sequence=0):
    size = llama.llama_state_seq_get_size(llm.ctx, sequence)
    data = np.empty(size, np.uint8)
    assert llama.llama_state_seq_get_data(llm.ctx, np.ctypeslib.as_ctypes(data), size, sequence)
    return data


def restore(llm, data):
    return llama.llama_state_seq_set_data(llm.ctx, np.ctypeslib.as_ctypes(data), len(data), 0)


@pytest.mark.parametrize("saved_with", [False, True])
@pytest.mark.parametrize(("model", "kind"), [("qwen35moe", "f16"), ("gpt-oss", "f32")])
def test_a_state_is_converted_without_loss(model, kind, saved_with, tiny):
    settings = {"type_k": kind, "type_v": kind}
    with (
        Probe(tiny(model), flash_attn=saved_with, **settings) as saver,
        Probe(tiny(model), flash_attn=not saved_with, n_ctx=512, **settings) as other,
    ):
        saver.decode(random_tokens(75))
        saved = state_bytes(saver)
        assert not restore(other, saved[: len(saved) - 100].copy())
        assert restore(other, saved) == len(saved)
        converted = state_bytes(other)
        assert converted.tobytes() != saved.tobytes()
        assert restore(saver, converted) and state_bytes(saver).tobytes() == saved.tobytes()
        other.position = saver.position
        assert relative_error(other.decode([7]), saver.decode([7])) < 2e-3


def test_values_of_another_type_are_refused(tiny):
    with (
        Probe(tiny("qwen3moe"), flash_attn=False) as saver,
        Probe(tiny("qwen3moe"), type_v="q8_0") as other,
        Probe(tiny("qwen3moe"), type_v="bf16", flash_attn=True) as same_size,
    ):
        saver.decode(random_tokens(9))
        assert not restore(other, state_bytes(saver)) and not restore(same_size, state_bytes(saver))


def goes_on(llm, state):
    """The reply after the state, for which only one token is new."""
    counter = Counter(llm)
    llm.load_state(state)
    prompt = [*state.input_ids[: state.n_tokens].tolist(), 7]
    counter.take()
    reply = text_of(llm(prompt, max_tokens=8, **GREEDY, **NO_ENDING))
    assert counter.batches[0] == 1
    return reply


def test_a_state_of_the_former_default_loads(load, tiny):
    saver = load("qwen35moe", flash_attn=False, **F16)
    saver.eval(random_tokens(40))
    state = pickle.loads(pickle.dumps(saver.save_state()))
    state.origin["flash_attn"] = False  # as it was once recorded
    with Llama(tiny("qwen35moe"), n_ctx=512, verbose=False) as llm:
        assert goes_on(llm, state) == goes_on(saver, state)


@pytest.mark.parametrize("sample", ["v1.state.pickle.gz", "v2.state.pickle.gz"])
def test_released_states_load_with_it(sample, load):
    state = pickle.loads(gzip.decompress((SAMPLES / sample).read_bytes()))
    assert goes_on(load("qwen35moe", flash_attn=True), state) == goes_on(load("qwen35moe"), state)


def test_a_slot_file_that_was_saved_without_it_loads(tiny, tmp_path):
    command = [*LLAMAHYBRID, "serve", "-t", 1, "--no-warmup", "-c", 512, "-m", tiny("qwen3moe")]
    command += ["--slot-save-path", tmp_path]
    request = {"prompt": random_tokens(20), "n_predict": 6, "temperature": 0, "id_slot": 0}
    with http_server([*command, "-fa", "off"]) as url:
        expected = complete(url, **request, return_tokens=True)["tokens"]
        assert exchange(url, "slots/0?action=save", {"filename": "old.bin"})[0] == 200
    with http_server(command) as url:
        assert exchange(url, "slots/0?action=restore", {"filename": "old.bin"})[0] == 200
        reply = complete(url, **request, return_tokens=True)
    assert reply["tokens"] == expected and reply["timings"]["cache_n"] == 19
