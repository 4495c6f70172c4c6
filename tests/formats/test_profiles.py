"""The .moeprof file, as `Profile` and the engine read and write it."""

import signal
import struct
import subprocess
import sys
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from support import SAMPLES, fixtures
from support.probe import Probe, random_tokens
from support.processes import heed_ctrl_c, run_python

from llamahybrid import Profile


def profile_bytes(n_layer=4, n_expert=16, *, magic=b"LMCP", version=1):
    return struct.pack("<4sIII", magic, version, n_layer, n_expert) + bytes(4 * n_layer * n_expert)


DAMAGED = {
    "16-byte header": b"",
    "does not start with LMCP": profile_bytes(magic=b"GGUF"),
    "format version 2": profile_bytes(version=2),
    "271 bytes": profile_bytes()[:-1],
    "273 bytes": profile_bytes() + b"\0",
}


def test_the_layout_is_kept_to_the_byte(tmp_path):
    Profile([[1, 2, 0.5], [0, 0, 99]]).save(path := tmp_path / "a.moeprof")
    assert path.read_bytes() == b"LMCP" + struct.pack("<III6f", 1, 2, 3, 1, 2, 0.5, 0, 0, 99)


def test_the_sample_of_version_1_opens():
    assert (Profile.load(SAMPLES / "v1.moeprof").scores == np.arange(64).reshape(4, 16)).all()


@given(arrays.arrays(np.float32, arrays.array_shapes(min_dims=2, max_dims=2)))
def test_scores_come_back_with_the_senseless_ones_as_zero(tmp_path_factory, scores):
    path = tmp_path_factory.getbasetemp() / "any.moeprof"
    path.write_bytes(profile_bytes(*scores.shape)[:16] + scores.tobytes())
    expected = np.where(np.isfinite(scores) & (scores > 0), scores, 0)
    assert (Profile.load(path).scores == expected).all()


@given(st.integers(0, 2**32 - 1), st.integers(0, 2**32 - 1), st.binary(min_size=1, max_size=3))
def test_a_header_that_lies_is_refused(tmp_path_factory, n_layer, n_expert, rest):
    path = tmp_path_factory.getbasetemp() / "any.moeprof"
    path.write_bytes(struct.pack("<4sIII", b"LMCP", 1, n_layer, n_expert) + rest)
    with pytest.raises(ValueError, match="cannot read the profile"):
        Profile.load(path)


@pytest.mark.parametrize("fault", DAMAGED)
def test_python_names_the_damage(fault, tmp_path):
    (path := tmp_path / "a.moeprof").write_bytes(DAMAGED[fault])
    with pytest.raises(ValueError, match=fault):
        Profile.load(path)


def test_profiles_need_no_native_library():
    code = "import sys, llamahybrid; llamahybrid.Profile([[1]]); print('cffi' in sys.modules)"
    assert run_python(code).stdout == "False\n"


@pytest.mark.parametrize(
    ("fault", "content"),
    [*DAMAGED.items(), ("5 layers of 16 experts, and this one has 4 layers", profile_bytes(5))],
)
def test_the_engine_names_the_mismatch_and_leaves_the_file(fault, content, tiny, emulate, tmp_path):
    (path := tmp_path / "a.moeprof").write_bytes(content)
    emulate()
    with pytest.warns(RuntimeWarning, match=fault):
        llm = Probe(tiny("qwen3moe"), moe_cache_mib=0.7, moe_cache_profile=path)
    with llm:
        llm.decode([1])
    assert path.read_bytes() == content
    assert list(tmp_path.iterdir()) == [path]


def test_the_highest_scores_fill_the_cache(tiny, emulate, tmp_path):
    (path := tmp_path / "a.moeprof").write_bytes((SAMPLES / "v1.moeprof").read_bytes())
    emulate()
    with Probe(
        tiny("qwen3moe"), moe_cache_mib=0.7, moe_cache_profile=path, flash_attn=False
    ) as llm:
        stats = llm.cache_stats()
    assert [layer.resident for layer in stats.layers] == [0, 0, stats.slots - 16, 16]


def test_the_engine_saves_decayed_counts_with_a_row_for_the_mtp_block(tiny, emulate, tmp_path):
    path = tmp_path / "new folder" / "é.moeprof"
    emulate()
    with Probe(tiny("mtp"), moe_cache_mib=0.7, moe_cache_profile=path) as llm:
        for token in random_tokens(20):
            llm.decode([token])
    uses = 4 * sum(0.99**age for age in range(20))
    assert Profile.load(path).scores.sum(axis=1) == pytest.approx([uses] * 4 + [0], rel=1e-5)


def test_a_failed_save_warns(tiny, emulate, tmp_path):
    emulate()
    llm = Probe(tiny("qwen3moe"), moe_cache_mib=0.7, moe_cache_profile=tmp_path / "in/a.moeprof")
    llm.decode([1])
    (tmp_path / "in").write_text("a file where the folder should be")
    with pytest.warns(RuntimeWarning, match="cannot save the profile"):
        llm.close()


GENERATE = """
import sys, llamahybrid
model, profile = sys.argv[1:3]
llm = llamahybrid.Llama(model, moe_cache_mib=0.7, moe_cache_profile=profile, verbose=False)
llm.eval([1])
print(flush=True)
while sys.argv[3] == "forever":
    llm.reset()
    llm.eval([2])
"""


@pytest.mark.parametrize("ending", [None, signal.SIGINT, signal.SIGTERM])
def test_the_profile_is_saved_however_the_program_ends(ending, tiny, emulate, tmp_path):
    emulate()
    path = tmp_path / "a.moeprof"
    command = [sys.executable, "-c", GENERATE, tiny("qwen3moe"), path, "forever" if ending else ""]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, preexec_fn=heed_ctrl_c
    ) as process:
        process.stdout.readline()
        if ending:
            process.send_signal(ending)
    assert process.returncode == -(ending or 0)
    assert Profile.load(path).scores.any()


def test_the_profile_is_saved_while_running(tiny, emulate, tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMAHYBRID_PROFILE_SAVE_SECONDS", "0")
    path = fixtures.random_profile(tmp_path / "a.moeprof")
    before = path.read_bytes()
    emulate()
    with Probe(tiny("qwen3moe"), moe_cache_mib=0.7, moe_cache_profile=path) as llm:
        llm.decode([1])
        deadline = time.monotonic() + 30
        while path.read_bytes() == before and time.monotonic() < deadline:
            time.sleep(0.01)
        assert Profile.load(path).scores.max() > 1
