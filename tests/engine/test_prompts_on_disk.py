"""The prompt cache across restarts."""

import concurrent.futures
import os
import shutil
import stat
import sys
import zipfile

import pytest
from support import SAMPLES, fixtures
from support.chats import NO_THINKING
from support.probe import random_tokens
from support.processes import run_python
from support.scripted import GREEDY, NO_ENDING, text_of

from devtools import sessions
from llamahybrid._store.folders import prompts_folder

PROMPT, PLAIN = random_tokens(600), {"max_tokens": 12, **GREEDY, **NO_ENDING}


def files():
    return sorted(prompts_folder().iterdir())


@pytest.fixture
def ask(load):
    """Starts the model, and closes it after one reply: its text, and the tokens that were reused."""

    def once(model="qwen35moe", prompt=PROMPT, **settings):
        with load(model, **{"prompt_cache_disk_mib": 64} | settings) as llm:
            reply = llm(prompt, **PLAIN)
        return text_of(reply), reply["timings"]["cache_n"]

    return once


@pytest.mark.parametrize(
    ("model", "settings"),
    [("qwen3moe", {}), ("qwen35moe", {}), ("mtp", {}), ("gpt-oss", {"swa_full": False})],
)
def test_a_prompt_is_not_read_again_after_a_restart(model, settings, ask):
    text, n_reused = ask(model, **settings)
    again, n_reused_again = ask(model, **settings)
    assert (again, n_reused) == (text, 0) and n_reused_again >= len(PROMPT) - 8


def test_it_is_off_by_default_and_private(ask, load):
    load("qwen35moe")(PROMPT, **PLAIN)
    assert not prompts_folder().exists()
    ask()
    modes = {stat.S_IMODE(path.stat().st_mode) for path in (prompts_folder(), *files())}
    assert modes == {0o700, 0o600} or sys.platform == "win32"


def test_a_session_that_restarts_at_every_turn_computes_little_more_than_is_new(load):
    models = []

    def restarted():
        if models:
            models.pop().close()
        models.append(load("qwen-bytes", n_ctx=4096, prompt_cache_disk_mib=64))
        return models[0]

    letters = dict.fromkeys(range(ord("a"), ord("z") + 1), 50)
    options = {"max_tokens": 20, "logit_bias": letters, **NO_THINKING}
    sessions.conversation(session := sessions.Session(sessions.asking(restarted, **options)))
    assert session.n_computed <= 1.2 * session.n_new


def test_other_weights_or_settings_find_nothing(ask, tiny, tmp_path):
    lora = fixtures.write_lora(tmp_path / "a.gguf", "qwen3moe", {"blk.0.attn_q.weight": (128, 64)})
    tuned = bytearray(tiny("qwen3moe").read_bytes())
    tuned[-1000] ^= 1
    (tmp_path / "tuned.gguf").write_bytes(tuned)
    ask("qwen3moe")
    others = [
        {"lora_path": lora},
        {"lora_path": lora, "lora_scale": 0.5},
        {"type_k": "f16"},
        {"rope_freq_base": 5000},
        {"kv_overrides": {"qwen3moe.expert_used_count": 1}},
    ]
    assert [ask("qwen3moe", **settings)[1] for settings in others] == [0] * len(others)
    assert ask(tmp_path / "tuned.gguf")[1] == 0
    assert ask(shutil.copy(tiny("qwen3moe"), tmp_path / "renamed.gguf"))[1] == len(PROMPT) - 1


def flipped(at):
    return lambda data: data[:at] + bytes([data[at] ^ 4]) + data[at:][1:]


@pytest.mark.parametrize(
    "damage",
    [flipped(9), flipped(70), flipped(-5), lambda data: data[:-1], lambda data: b""],
    ids=["header", "tokens", "payload", "cut", "empty"],
)
@pytest.mark.parametrize("kind", [".kv", ".checkpoint"])
def test_a_damaged_file_costs_only_time_and_is_replaced(kind, damage, ask):
    text, _ = ask()
    for path in prompts_folder().glob(f"*{kind}"):
        path.write_bytes(damage(path.read_bytes()))
    assert ask() == (text, 0)
    assert ask() == (text, len(PROMPT) - 8)


def test_it_stays_within_its_size_and_keeps_the_newest(ask):
    for seed in range(4):
        ask("qwen3moe", random_tokens(600, seed), prompt_cache_disk_mib=1.5)
        assert 0 < sum(path.stat().st_size for path in files()) <= 1.5 * 2**20
        for path in files():
            os.utime(path, (earlier := path.stat().st_mtime - 3600, earlier))
    assert ask("qwen3moe", random_tokens(600, 3), prompt_cache_disk_mib=1.5)[1] == 599


PROGRAM = """
import resource, signal, sys, llamahybrid, numpy
model, seed, largest_file = sys.argv[1], *map(int, sys.argv[2:])
llm = llamahybrid.Llama(model, n_ctx=1024, n_threads=1, prompt_cache_disk_mib=3, verbose=False)
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, -1))
for number in range(6):
    prompt = numpy.random.default_rng((number + seed) % 6).integers(256, size=600).tolist()
    print((number + seed) % 6, ascii(llm(prompt, temperature=0)["choices"][0]["text"]))
"""


@pytest.mark.skipif(sys.platform == "win32", reason="it limits the size of files")
def test_two_processes_share_it_and_a_full_disk_costs_only_time(tiny):
    def run(seed, largest_file=-1):
        return run_python(PROGRAM, tiny("qwen35moe"), seed, largest_file, check=True)

    full = run(0, 20_000)
    assert "could not be kept on disk" in full.stderr and not list(prompts_folder().glob("*.part"))
    with concurrent.futures.ThreadPoolExecutor() as pool:
        for result in pool.map(run, (0, 1)):  # neither closes its model
            assert sorted(result.stdout.splitlines()) == full.stdout.splitlines()
    assert 2**20 < sum(path.stat().st_size for path in files()) <= 3 * 2**20


def test_the_sample_of_the_format_opens(ask):
    text, _ = ask(prompt=PROMPT[:30], prompt_cache_disk_mib=0)
    with zipfile.ZipFile(SAMPLES / "v1.prompts.zip") as sample:
        sample.extractall(prompts_folder())
    assert ask(prompt=PROMPT[:30]) == (text, 22)
