"""`--cache-disk`, idle sleep, and `llamahybrid cache`."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import time

import pytest
from support import fixtures, vision
from support.probe import random_tokens
from support.processes import LLAMAHYBRID, exchange, http_server
from support.reciter import Reciter
from support.served_prompts import EXACT, ask, assert_fresh, assert_reuses, n_cached

from devtools.synthetic import write_model
from llamahybrid._cli import main, server_command
from llamahybrid._engine.runner import shared_prefix
from llamahybrid._store.folders import prompts_folder

PROMPT = random_tokens(300)
FLAGS = ["-t", 1, "--no-warmup", "-c", 1024, *EXACT, "--cache-disk", 64]


def launch(*arguments):
    return server_command.launch([*map(str, arguments)])


def serving(model, *flags):
    command, environment = launch(model, *FLAGS, *flags)
    return http_server(command, env=environment, stderr=subprocess.DEVNULL)


def cache(capsys, *arguments):
    main(["cache", *arguments])
    out = capsys.readouterr().out
    return json.loads(out) if "--json" in arguments else out


def test_a_prompt_outlasts_a_restart_and_the_command_clears_it(tiny, capsys):
    assert "No prompts are kept" in cache(capsys) and cache(capsys, "clear", "--json")["files"] == 0
    with serving(tiny("mtp")) as url:
        longer = [*PROMPT, *ask(url, PROMPT, n_predict=20)["tokens"], 1, 2]
        ask(url, random_tokens(100, 1), cache_prompt=False)
    (other := prompts_folder() / "notes.kv.txt").write_text("the user's own")
    report, files = cache(capsys, "--json"), set(prompts_folder().iterdir()) - {other}
    assert report["size_bytes"] == sum(file.stat().st_size for file in files) > 0
    assert report["kinds"]["kv"]["files"] == 2 and f"in {len(files)} files" in cache(capsys)

    with serving(tiny("mtp")) as url:
        assert_reuses(319, url, longer)
        assert cache(capsys, "clear", "--json")["size_bytes"] >= report["size_bytes"]
        assert not any(file.exists() for file in files if file.suffix == ".kv") and other.exists()
        assert_fresh(url, ask(url, longer), longer)


def test_the_command_line_names_each_file_by_its_weights(tiny, tmp_path):
    def weights(model, *flags):
        command, _ = launch(model, *FLAGS, *flags)
        assert command[command.index("--cache-disk-folder") + 1] == str(prompts_folder())
        return command[command.index("--cache-disk-weights") + 1]

    model = tiny("qwen3moe")
    write_model(tuned := tmp_path / "tuned.gguf", fixtures.SHAPES["qwen3moe"], seed=1)
    visions = [vision.write_encoder(tmp_path / f"vision{seed}.gguf", seed=seed) for seed in (0, 1)]
    found = [weights(model), weights(tuned), weights(model, "--drafter", tuned)]
    found += [weights(model, "--mmproj", each) for each in visions]
    assert len(set(found)) == 5 and weights(shutil.copy(model, tmp_path)) == found[0]


@pytest.mark.extended
def test_a_server_with_other_settings_uses_none_of_it(tiny):
    rope = ["--override-kv", "qwen3moe.attention.layer_norm_rms_epsilon=float:0.01"]
    found = []
    for flags in ([], ["-ctk", "f16"], ["-ctk", "bf16"], rope, ["--rope-freq-base", 99], []):
        with serving(tiny("qwen3moe"), *flags) as url:
            found.append(n_cached(ask(url, PROMPT)))
    assert found == [0] * 5 + [299]


def wait_until_asleep(url):
    deadline = time.monotonic() + 60
    while not exchange(url, "props")[1]["is_sleeping"]:
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.mark.extended
@pytest.mark.parametrize("disk_mib", [0, 64])
def test_it_outlasts_a_sleep_unless_the_model_is_replaced(disk_mib, tiny, tmp_path):
    model = shutil.copy(tiny("mtp"), tmp_path)
    with serving(model, "--sleep-idle-seconds", 1, "--cache-disk", disk_mib) as url:
        longer = [*PROMPT, *ask(url, PROMPT, n_predict=20)["tokens"], 1, 2]
        wait_until_asleep(url)
        assert_reuses(319, url, longer)
        wait_until_asleep(url)
        write_model(model, fixtures.SHAPES["mtp"], seed=1)
        assert n_cached(ask(url, longer)) == 0


@pytest.mark.parametrize(
    ("flags", "expected"), [("--cache-ram -1", "-1"), ("-cram 0", "0"), ("", r"[1-9]\d+")]
)
def test_its_ram_is_planned_unless_it_is_given(flags, expected, tiny, capsys, known_rates):
    command, _ = launch(tiny("mtp"), *flags.split())
    assert len(re.findall(rf" (--cache-ram|-cram) {expected} ", " ".join(command))) == 1
    main(["plan", str(tiny("mtp")), "--json", "--cache-disk", "0", *flags.split()])
    assert re.search(f"--cache-ram {expected} ", json.loads(capsys.readouterr().out)["server"])


def _call(name, key, value):
    call = f"<function={name}>\n<parameter={key}>\n{value}\n</parameter>\n</function>"
    return f"Let me think.\n</think>\n\n<tool_call>\n{call}\n</tool_call>"


@contextlib.contextmanager
def _opencode(model, flags, project, log):
    """Gives a function that has opencode take one turn."""
    command = [*LLAMAHYBRID, "serve", model, "-c", 65536, "--cache-disk", 512, "--log-file", log]
    with http_server(
        [*command, "-t", 1, "-tb", 1, "--temp", 1, "--top-p", 1, *flags], stderr=subprocess.DEVNULL
    ) as url:
        provider = {"npm": "@ai-sdk/openai-compatible", "options": {"baseURL": f"{url}/v1"}}
        provider["models"] = {"local": {"limit": {"context": 65536, "output": 8192}}}
        config = {"model": "llamahybrid/local", "provider": {"llamahybrid": provider}}
        config |= {"enabled_providers": ["llamahybrid"], "share": "disabled"}
        offline = ["MODELS_FETCH", "AUTOUPDATE", "DEFAULT_PLUGINS", "LSP_DOWNLOAD"]
        environment = {f"OPENCODE_DISABLE_{name}": "1" for name in offline}
        environment |= {"HOME": str(project.parent), "PATH": os.environ["PATH"]}
        environment |= {"npm_config_offline": "true", "npm_config_fetch_retries": "0"}
        environment["OPENCODE_CONFIG_CONTENT"] = json.dumps(config)
        yield lambda *words: subprocess.run(
            ["opencode", "run", *words],
            cwd=project,
            env=environment,
            stdin=subprocess.DEVNULL,
            check=True,
            timeout=600,
        )


@pytest.mark.extended
@pytest.mark.skipif(not shutil.which("opencode"), reason="it needs npm's opencode-ai on the PATH")
def test_opencode_reads_no_prefix_twice(tmp_path):
    (project := tmp_path / "project").mkdir()
    for name in ("a.txt", "b.txt"):
        (project / name).write_text(f"This is {name}.\n" * 20)
    texts = ["Let me think.\n</think>\n\nI have read the files."]
    texts += [_call("read", "filePath", project / name) for name in ("a.txt", "b.txt")]
    model = Reciter(texts).write(tmp_path / "reciter.gguf", recurrent=True)
    (prompts := tmp_path / "prompts").mkdir()
    flags = ["--log-prompts-dir", prompts, *Reciter(texts).flags_against_the_first()]
    logs = [tmp_path / "first.log", tmp_path / "second.log"]
    with _opencode(model, flags, project, logs[0]) as say:
        say("Read the files.")
        say("--continue", "Read them again.")
    with _opencode(model, flags, project, logs[1]) as say:
        say("--continue", "And once more, after the restart.")
        say("This is a new session.")

    texts = [path.read_text() for path in sorted(prompts.iterdir())]
    assert sum("<tool_response>" in text for text in texts) >= 3
    pattern = r"prompt eval time = .*? / +(\d+) tokens"
    computed = [int(count) for log in logs for count in re.findall(pattern, log.read_text())]
    seen, new = [[]], []
    for text in texts:  # a byte is at most one token
        tokens = list(text.encode())
        new.append(len(tokens) - max(shared_prefix(tokens, each) for each in seen))
        seen.append(tokens)
    print(*zip(map(len, texts), new, computed, strict=True), sep="\n")
    assert sum(computed) <= sum(new)
