"""Experts that stay on disk: the same logits, few reads, and failures that name the file."""

import json
import os
import shutil
import subprocess
import sys
import time
import urllib.error

import numpy as np
import pytest
from support import fixtures
from support.mappings import mapped_kib
from support.probe import EXACT, Probe, random_tokens, relative_error
from support.processes import LLAMAHYBRID, complete, http_server, metrics, run_command, run_python

from devtools import synthetic
from llamahybrid import Profile
from llamahybrid._formats.gguf_facts import read_facts
from llamahybrid._native import llama

SLOT_MIB = 3 * 12 / 1024  # of the F32 shapes: each matrix has a sector to spare
BATCHES = [random_tokens(size, size) for size in (40, 1, 1, 2, 1, 5, 31, 1, 100, 1, 3, 1, 1)]


def logits(path, **settings):
    with Probe(path, **EXACT, **settings) as llm:
        found = [llm.decode(batch, prompt=len(batch) > 31) for batch in BATCHES]
        return np.concatenate(found), llm.cache_stats()


@pytest.mark.parametrize("ram_mib", [1.2, 2, 4, 100])
def test_the_logits_are_the_same_bits_as_with_all_experts_in_ram(ram_mib, tiny):
    expected, _ = logits(tiny("mixed-types"))
    found, stats = logits(tiny("mixed-types"), moe_ram_mib=ram_mib)
    assert found.tobytes() == expected.tobytes()
    assert 0 < stats.ram_bytes <= ram_mib * 2**20
    assert (stats.disk_reads > 64) == (ram_mib < 100)


@pytest.mark.parametrize("model", ["qwen35moe", "gpt-oss", "merged", "scaled", "mtp"])
def test_each_kind_of_layer_runs_in_a_few_slots(model, tiny):
    found, stats = logits(tiny(model), moe_ram_mib=3 * SLOT_MIB)
    assert relative_error(found, logits(tiny(model))[0]) < 1e-5 and stats.disk_reads > 64


@pytest.mark.parametrize("n_slots", [4, pytest.param(24, marks=pytest.mark.extended)])
@pytest.mark.parametrize(
    ("machine", "settings"),
    [
        ({"order": "uploads-first"}, {"moe_cache_mib": 0.7}),
        ({"order": "compute-first"}, {"moe_cache_mib": 0.7}),
        ({"events": 0}, {"moe_cache_mib": 0.7}),
        ({}, {"moe_cache_mib": 0.35}),  # too few slots to lend
        ({}, {"moe_cache_mib": 0.7, "moe_cache_upload_mib": 0}),
        ({}, {"moe_cache_mib": 0.7, "n_gpu_layers": 3}),
        ({}, {"n_cpu_moe": 3, "moe_cache_mib": 0}),
        ({"devices": 2}, {"moe_cache_mib": 1.4}),
    ],
)
@pytest.mark.filterwarnings("ignore:.*is not cached", "ignore:there is no hybrid cache")
def test_with_a_gpu(machine, settings, n_slots, tiny, emulate, tmp_path):
    expected, _ = logits(tiny("qwen35moe"))
    emulate(**machine)
    profile = fixtures.random_profile(tmp_path / "start.moeprof")
    found, stats = logits(
        tiny("qwen35moe"), moe_ram_mib=n_slots * SLOT_MIB, moe_cache_profile=profile, **settings
    )
    assert relative_error(found, expected) < 1e-5 and stats.disk_reads > 0
    assert (stats.hits > 0) == (settings["moe_cache_mib"] > 0)


@pytest.mark.parametrize(
    "settings",
    [
        {"moe_cache_mib": 9, "use_mmap": True},
        pytest.param({"n_cpu_moe": 3, "op_offload": False}, marks=pytest.mark.extended),
    ],
)
def test_with_a_gpu_the_bits_are_the_same_if_the_same_device_has_each_expert(
    settings, tiny, emulate
):
    """The devices round differently. Pinned or offloaded, more of a prompt would go to the GPU."""
    emulate()
    expected, _ = logits(tiny("mixed-types"), **settings)
    found, stats = logits(tiny("mixed-types"), moe_ram_mib=2, **settings)
    assert found.tobytes() == expected.tobytes() and stats.disk_reads > 64


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("on_gpu", [False, True])
def test_the_file_is_not_mapped(on_gpu, tiny, emulate, tmp_path):
    """On Windows, a mapping would make the direct reads wait for each other."""
    if on_gpu:
        emulate()
    path = shutil.copy(tiny("mixed-types"), tmp_path / "m.gguf")
    with Probe(path, moe_ram_mib=2, moe_cache_mib=6 * on_gpu, n_ubatch=64) as llm:
        for batch in BATCHES:
            llm.decode(batch, prompt=len(batch) > 31)
        assert mapped_kib(path) is None


def test_llama_cpp_can_still_save_the_model(tiny, tmp_path):
    with Probe(tiny("qwen3moe"), moe_ram_mib=0.2) as llm:
        llama.llama_model_save_to_file(llm.model, bytes(tmp_path / "saved.gguf"))
    saved, own = (
        read_facts(path).tensors["blk.3.ffn_up_exps.weight"].fingerprint()
        for path in (tmp_path / "saved.gguf", tiny("qwen3moe"))
    )
    assert saved == own


def test_a_split_model(tiny, tmp_path):
    first, *others = fixtures.split(tiny("qwen3moe"), tmp_path / "split.gguf")
    found, _ = logits(first, moe_ram_mib=4 * SLOT_MIB)
    assert others and relative_error(found, logits(tiny("qwen3moe"))[0]) < 1e-5


def reads(llm, tokens, **how):
    before = llm.cache_stats().disk_reads
    llm.position = 0
    llm.reset()
    llm.decode(tokens, **how)
    return llm.cache_stats().disk_reads - before


def test_a_prompt_reads_an_expert_once_and_leaves_what_decoding_used(tiny):
    with Probe(tiny("qwen3moe"), moe_ram_mib=40 * SLOT_MIB) as llm:
        n_used = reads(llm, [7])
        assert 16 < reads(llm, random_tokens(200), prompt=True) <= 64 - n_used
        assert reads(llm, [7]) == 0


def test_decoding_keeps_the_most_recently_used(tiny):
    with Probe(tiny("qwen3moe"), moe_ram_mib=34 * SLOT_MIB) as llm:
        reads(llm, [7])
        for token in range(8, 20):
            reads(llm, [token])
            assert reads(llm, [7]) == 0
        assert sum(reads(llm, [token]) for token in range(8, 20)) > 0


def test_an_expert_in_vram_leaves_its_place_in_ram_to_another(tiny, emulate, tmp_path):
    emulate()
    profile = fixtures.random_profile(tmp_path / "start.moeprof")
    sizes = {"moe_cache_mib": 1, "moe_ram_mib": 40 * SLOT_MIB, "moe_cache_upload_mib": 0}
    with Probe(tiny("qwen3moe"), moe_cache_profile=profile, **sizes) as llm:
        assert 24 <= llm.cache_stats().slots < 64  # so only both together hold all
        assert sum(reads(llm, [token]) for token in range(60)) == 0


def test_so_does_one_that_has_just_been_uploaded(tiny, emulate):
    emulate()
    sizes = {"moe_cache_mib": 1, "moe_ram_mib": 34 * SLOT_MIB}
    with Probe(tiny("qwen3moe"), **sizes) as llm:
        n_slots = llm.cache_stats().slots
        n_reads = sum(reads(llm, [token]) for token in range(40))
    assert n_slots + 34 > 64 and n_reads == 64  # so none was read twice


def test_the_profile_is_kept_without_a_gpu_and_says_what_to_read_first(tiny, tmp_path):
    settings = {"moe_ram_mib": 24 * SLOT_MIB, "moe_cache_profile": tmp_path / "p.moeprof"}
    with Probe(tiny("qwen3moe"), **settings) as llm:
        n_used = reads(llm, [7])
    assert np.count_nonzero(Profile.load(tmp_path / "p.moeprof").scores) == n_used > 0
    with Probe(tiny("qwen3moe"), **settings) as llm:
        deadline = time.monotonic() + 60
        while llm.cache_stats().disk_bytes < n_used * fixtures.EXPERT_BYTES:
            assert time.monotonic() < deadline
        assert reads(llm, [7]) == 0


def shrink(path):
    os.truncate(path, read_facts(path).tensors["blk.2.ffn_up_exps.weight"].offset + 100)


@pytest.mark.skipif(sys.platform == "win32", reason="no program can write the file there")
@pytest.mark.parametrize("on_gpu", [False, True])
@pytest.mark.parametrize("prompt", ["a", "b" * 100], ids=["short", "long"])
def test_a_file_that_shrinks_ends_the_reply(prompt, on_gpu, load, tiny, emulate, tmp_path):
    if on_gpu:
        emulate()
    path, profile = shutil.copy(tiny("mtp"), tmp_path / "möd.gguf"), tmp_path / "p.moeprof"
    settings = {"moe_ram_mib": 4 * SLOT_MIB, "moe_cache_profile": profile}
    settings |= {"moe_cache_mib": 0.7} if on_gpu else {}
    with load(path, **settings) as llm:
        llm("Hello", max_tokens=1, draft=None)
    healthy = profile.read_bytes()
    profile.unlink()
    with load(path, **settings) as llm:
        llm("Hello", max_tokens=1, draft=None)
        shrink(path)
        for _ in range(2):
            with pytest.raises(OSError, match=r"möd\.gguf: it has become shorter; load the"):
                llm(prompt, max_tokens=20)
    assert profile.read_bytes() == healthy


@pytest.fixture
def two_models(tiny, tmp_path):
    """The paths of a model, and of another of the same size."""
    synthetic.write_model(other := tmp_path / "other.gguf", fixtures.SHAPES["qwen3moe"], seed=1)
    assert other.stat().st_size == tiny("qwen3moe").stat().st_size
    return shutil.copy2(tiny("qwen3moe"), tmp_path / "m.gguf"), other


@pytest.mark.skipif(sys.platform == "win32", reason="no program can write the file there")
@pytest.mark.parametrize(
    "settings",
    [{"moe_ram_mib": 0.2}, {}, {"moe_cache_mib": 0.7, "moe_pinned_mib": 0.5}],
    ids=["on disk", "mapped", "partly pinned"],
)
def test_a_file_copied_over_the_model_ends_every_reply(settings, two_models, load, tiny, emulate):
    if "moe_cache_mib" in settings:
        emulate()
    path, other = two_models
    llm = load(path, **settings)
    llm("Hi", max_tokens=2)
    for source in (other, tiny("qwen3moe")):  # the first may have been read in between
        shutil.copy2(source, path)
        with pytest.raises(OSError, match=r"m\.gguf: it has been changed; load the model again"):
            llm("Hello")


@pytest.mark.skipif(sys.platform == "win32", reason="no program can write the file there")
def test_a_change_during_a_batch_fails_that_batch(two_models):
    class Overwriting(Probe):
        def _see(self, *_):
            while to_copy:
                shutil.copyfile(to_copy.pop(), two_models[0])
            return False

    to_copy = []
    with Overwriting(two_models[0], watch="any", moe_ram_mib=0.2) as llm:
        to_copy.append(two_models[1])
        with pytest.raises(OSError, match="it has been changed"):
            llm.eval([5, 6, 7])


@pytest.mark.skipif(sys.platform == "win32", reason="an open file keeps its name there")
def test_a_file_that_takes_the_models_name_is_never_read(two_models, load):
    path, other = two_models
    llm = load(path, moe_ram_mib=0.2)
    other.replace(path)
    found, expected = (each("Hello", temperature=0) for each in (llm, load("qwen3moe")))
    assert found["choices"] == expected["choices"]
    assert not llama.llama_init_from_model(llm.model, llm.context_params)


EXITING_CHILD = """
import json, os, signal, sys, llamahybrid
llm = llamahybrid.Llama(sys.argv[1], verbose=False, n_ctx=256, **json.loads(sys.argv[2]))
before = llm("ab", max_tokens=4, temperature=0)["choices"]
for closes in (False, True):
    if not os.fork():
        signal.alarm(30)
        if closes:
            llm.close()
        sys.exit(0)
    print("status", os.wait()[1], flush=True)
print("saved", os.path.exists(llm.plan.settings["moe_cache_profile"]))
llm.reset()
print("same", llm("ab", max_tokens=4, temperature=0)["choices"] == before)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="it forks")
@pytest.mark.parametrize("cache_mib", [0, pytest.param(0.7, marks=pytest.mark.extended)])
def test_a_forked_child_exits_and_leaves_the_profile_to_its_parent(
    cache_mib, tiny, emulate, tmp_path
):
    if cache_mib:
        emulate()
    profile = tmp_path / "p.moeprof"
    settings = {"moe_ram_mib": 0.2, "moe_cache_mib": cache_mib, "moe_cache_profile": str(profile)}
    result = run_python(EXITING_CHILD, tiny("qwen3moe"), json.dumps(settings))
    assert result.stdout.splitlines() == ["status 0", "status 0", "saved False", "same True"]
    assert result.returncode == 0 and profile.exists()


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_read_error_names_the_file_and_its_cause(load, tiny, tmp_path):
    import fcntl

    llm = load(path := shutil.copy(tiny("qwen3moe"), tmp_path / "m.gguf"), moe_ram_mib=0.2)
    folder = os.open(tmp_path, os.O_RDONLY)
    for number in map(int, os.listdir("/proc/self/fd")):  # noqa: PTH208
        is_model = os.path.realpath(f"/proc/self/fd/{number}") == str(path)
        if is_model and fcntl.fcntl(number, fcntl.F_GETFL) & os.O_DIRECT:
            os.dup2(folder, number)  # every read fails from now on, as with a lost drive
    os.close(folder)
    with pytest.raises(OSError, match=r"m\.gguf: Is a directory"):
        llm("Hello")


def test_the_server(load, tiny, tmp_path):
    path = shutil.copy(tiny("qwen3moe"), tmp_path / "m.gguf")
    expected = list(zip(load(path).generate([5, 6, 7], temp=0), range(12), strict=False))
    flags = ["--moe-ram-mib", 0.3, "-ctk", "f32", "-ctv", "f32", "--moe-cache-profile", "mine"]
    with http_server([*LLAMAHYBRID, "serve", "-m", path, *flags], stderr=subprocess.DEVNULL) as url:
        request = {"prompt": [5, 6, 7], "n_predict": 12, "temperature": 0, "return_tokens": True}
        assert complete(url, **request)["tokens"] == [token for token, _ in expected]
        counts = metrics(url)
        assert counts["moe_cache_disk_bytes_total"] > counts["moe_cache_ram_bytes"] > 0
        if sys.platform != "win32":
            shrink(path)
            with pytest.raises(urllib.error.HTTPError) as refusal:
                complete(url, prompt="Hello", n_predict=12)
            assert "m.gguf: it has become shorter" in json.load(refusal.value)["error"]["message"]
            assert metrics(url)["moe_cache_disk_reads_total"] > 0


@pytest.mark.parametrize("seed", [0, 10])  # the second reply has no text
def test_chat_shows_what_came_from_disk(seed, tiny):
    ask = ["-p", "Hi", "-n", 8, "--seed", seed, "-c", 256]
    said = run_command("chat", "-m", tiny("qwen-bytes"), "--moe-ram-mib", 0.3, *ask)
    assert "MB a token from disk" in said.stderr


def test_mistakes_are_named(load, emulate):
    with pytest.raises(ValueError, match=r"moe_ram_mib must be at least 0\.08"):
        load("qwen3moe", moe_ram_mib=0.01)
    with pytest.raises(ValueError, match="not with llama.cpp's own"):  # noqa: RUF043
        load("qwen3moe", moe_ram_mib=1, moe_cache_mib=1, moe_cache_hybrid=False)
    emulate()
    with pytest.warns(RuntimeWarning, match="moe_ram_mib is not used, as no experts are in RAM"):
        load("qwen3moe", moe_ram_mib=1)


def test_a_layer_that_needs_llama_cpps_ops_is_right_and_is_named(tiny, tmp_path):
    matrices = {"blk.1.ffn_up_exps.weight": (16, 32, 64)}
    lora = str(fixtures.write_lora(tmp_path / "lora.gguf", "qwen3moe", matrices))
    with pytest.warns(RuntimeWarning, match="layer 1 .* through the mapping"):
        found, _ = logits(tiny("qwen3moe"), lora_path=lora, moe_ram_mib=0.2)
    assert relative_error(found, logits(tiny("qwen3moe"), lora_path=lora)[0]) < 1e-5
