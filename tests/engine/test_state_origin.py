"""A saved state gives a right answer or none, whichever model it is given to."""

import gzip
import pickle
import shutil
import sys
from unittest import mock

import gguf
import pytest
from support import SAMPLES, fixtures
from support.probe import random_tokens
from support.scripted import GREEDY, NO_ENDING, Counter, text_of

import llamahybrid
from devtools.synthetic import write_model
from llamahybrid import LlamaDiskCache
from llamahybrid._formats.gguf_facts import read_facts
from llamahybrid._store.fingerprints import Weights

PLAIN, PROMPT = {"max_tokens": 12, **GREEDY, **NO_ENDING}, random_tokens(150)
MODEL = "qwen35moe"


def answer(llm):
    reply = llm([*PROMPT, 7], **PLAIN)
    return text_of(reply), reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def state_of(llm):
    llm.eval(PROMPT)
    return pickle.loads(pickle.dumps(llm.save_state()))


def unnamed(state):
    """As llama-cpp-python and the first release saved it."""
    del state.origin
    return state


@pytest.fixture(scope="module")
def fine_tune(tiny, tmp_path_factory):
    """One expert of one layer differs."""
    path = shutil.copy(tiny(MODEL), tmp_path_factory.mktemp("tuned") / "tuned.gguf")
    tensors = {each.name: each for each in gguf.GGUFReader(path, "r+").tensors}
    tensors["blk.0.ffn_down_exps.weight"].data[5] *= -20
    return path


@pytest.fixture
def lora(tmp_path):
    return fixtures.write_lora(tmp_path / "a.gguf", MODEL, {"blk.0.ffn_up_shexp.weight": (32, 64)})


@pytest.mark.parametrize(
    ("cause", "settings"),
    [
        ("weights", {}),
        ("LoRA", {}),
        ("rope_freq_base", {"rope_freq_base": 500}),
        ("rope_freq_scale", {"rope_freq_scale": 0.5}),
        ("type_k", {"type_k": "f16"}),
        ("expert_used_count", {"kv_overrides": {f"{MODEL}.expert_used_count": 1}}),
    ],
)
def test_another_models_state_is_an_error_and_in_a_cache_a_miss(
    cause, settings, load, fine_tune, lora, tmp_path
):
    saver = load(MODEL)
    llm = load(
        fine_tune if cause == "weights" else MODEL,
        **settings | ({"lora_path": lora} if cause == "LoRA" else {}),
    )
    expected = answer(llm)
    with pytest.raises(ValueError, match=f"saved with .*{cause}"):
        llm.load_state(state := state_of(saver))
    assert llm.n_tokens > len(PROMPT)  # nothing has changed
    llm.set_cache(LlamaDiskCache(tmp_path / "cache"))
    for stored in (state, unnamed(pickle.loads(pickle.dumps(state)))):
        llm.cache.cache.clear()
        llm.cache[PROMPT] = stored
        llm.reset()
        assert answer(llm) == (expected[0], 0)


def test_a_loras_scale_is_part_of_the_origin(load, lora):
    with pytest.raises(ValueError, match="lora_scale"):
        load(MODEL, lora_path=lora, lora_scale=0.5).load_state(
            state_of(load(MODEL, lora_path=lora))
        )


def test_what_does_not_change_the_logits_is_not(load, tiny, emulate, tmp_path):
    state = state_of(saver := load(MODEL))
    emulate()
    llm = load(
        fixtures.split(tiny(MODEL), tmp_path / "renamed.gguf")[0],
        n_ctx=512,
        n_batch=64,
        moe_cache_mib=1,
        rope_freq_base=1e7,
        rope_freq_scale=1,
    )
    counter = Counter(llm)
    llm.load_state(state)
    assert not counter.take() and answer(llm) == (answer(saver)[0], len(PROMPT))


@pytest.mark.parametrize(
    ("model", "settings"),
    [("qwen3moe", {}), ("mtp", {}), ("gpt-oss", {"swa_full": False}), ("qwen3moe", {"type_k": 1})],
)
def test_an_unnamed_state_is_taken_by_its_own_model(model, settings, load):
    saver, llm = load(model, **settings), load(model, **settings)
    counter = Counter(llm)
    llm.load_state(unnamed(state_of(saver)))
    assert counter.take() < len(PROMPT) / 2 and answer(llm) == (answer(saver)[0], len(PROMPT))


@pytest.mark.extended
def test_a_long_unnamed_state_is_taken_by_its_own_quantised_model(load):
    llm = load("mixed-types", n_batch=48)
    state, counter = unnamed(state_of(llm)), Counter(llm)
    llm.load_state(state)
    assert counter.take() == 48 + 2 and llm.n_tokens == len(PROMPT)


@pytest.mark.parametrize("differs_in", ["weights", "rope"])
def test_another_model_runs_an_unnamed_states_tokens_again(differs_in, load, fine_tune):
    llm = load(fine_tune) if differs_in == "weights" else load(MODEL, rope_freq_base=500)
    expected, counter = answer(llm)[0], Counter(llm)
    llm.load_state(unnamed(state_of(load(MODEL))))
    assert counter.take() > len(PROMPT) and answer(llm) == (expected, len(PROMPT))


def test_a_file_that_is_replaced_after_the_load_does_not_lend_its_name(load, tiny, tmp_path):
    llm = load(path := shutil.copy(tiny(MODEL), tmp_path / "m.gguf"), use_mmap=False)
    write_model(path, fixtures.SHAPES[MODEL], seed=1)
    expected = answer(newer := load(path))[0]
    newer.load_state(state_of(llm))
    assert answer(newer)[0] == expected != answer(llm)[0]


def test_one_bit_changes_the_fingerprint(tiny, tmp_path):
    data = bytearray(tiny(MODEL).read_bytes())
    data[-100] ^= 1
    (path := tmp_path / "m.gguf").write_bytes(data)
    assert Weights(read_facts(path)).fingerprint != Weights(read_facts(tiny(MODEL))).fingerprint


def test_the_weights_are_read_once_and_only_for_a_state_that_leaves_its_model(load):
    with mock.patch.object(Weights, "_hash", return_value="a hash") as hashing:
        (llm := load(MODEL)).eval(PROMPT)
        llm.load_state(llm.save_state())
        assert not hashing.called
        load(MODEL).load_state(state := state_of(load(MODEL)))
    assert hashing.call_count == 1 and state.origin["weights"] == "a hash"


def test_a_state_without_the_keys_before_its_window_is_not_taken_as_whole(load):
    with pytest.raises(ValueError, match="swa_full"):
        load("gpt-oss", swa_full=True).load_state(state_of(load("gpt-oss", swa_full=False)))


def test_a_setting_that_only_one_release_names_is_not_compared(load):
    state = state_of(load(MODEL))
    state.origin["newer"] = state.origin.pop("yarn_orig_ctx")
    (llm := load(MODEL)).load_state(state)
    assert answer(llm)[1] == len(PROMPT)


def test_the_sample_of_a_named_state_opens(load, fine_tune):
    state = pickle.loads(gzip.decompress((SAMPLES / "v2.state.pickle.gz").read_bytes()))
    counter = Counter(llm := load(MODEL))
    llm.load_state(state)
    assert not counter.take()
    assert llm.sample(temp=0) == next(load(MODEL).generate(list(range(1, 9)), temp=0))
    with pytest.raises(ValueError, match="weights"):
        load(fine_tune).load_state(state)


@pytest.mark.skipif(sys.platform == "win32", reason="it has access lists instead")
def test_a_disk_cache_is_private_and_an_older_one_becomes_so(load, tmp_path):
    def readable_by_others(folder):
        return [path for path in folder.rglob("*") if path.is_file() and path.stat().st_mode & 0o77]

    state, llm = unnamed(state_of(load(MODEL))), load(MODEL)
    (older := LlamaDiskCache.__base__(str(tmp_path)))[PROMPT] = state
    older.cache.close()
    for path in (tmp_path, *tmp_path.rglob("*")):
        path.chmod(0o755)
    (notes := tmp_path / "notes.txt").touch()
    notes.chmod(0o644)
    llm.set_cache(llamahybrid.llama_cache.LlamaDiskCache(str(tmp_path)))
    assert answer(llm)[1] == len(PROMPT) and len(list(tmp_path.rglob("*.val"))) == 2
    assert readable_by_others(tmp_path) == [notes] and tmp_path.stat().st_mode & 0o777 == 0o755
    LlamaDiskCache(new := tmp_path / "new")[PROMPT] = state
    assert not readable_by_others(new) and new.stat().st_mode & 0o777 == 0o700
