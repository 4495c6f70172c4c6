"""The server's command line describes the engine fully, and Python and the server follow the same policies."""

import os
import subprocess

import pytest
from support import fixtures
from support.processes import complete, exchange, http_server, metrics

from devtools.synthetic import add_byte_vocabulary, write_model
from llamahybrid._cli import server_command, setting_flags
from llamahybrid._engine import loading
from llamahybrid._native import LIBRARY_FOLDER, ffi
from llamahybrid._planning.plan import Planned
from llamahybrid._replies.chat_request import ChatRequest
from llamahybrid._replies.templates import ChatSession, Template
from llamahybrid._settings.load import SETTINGS, LoadSettings

SERVER = LIBRARY_FOLDER / "llama-server"


def refusal(*flags):
    result = subprocess.run([SERVER, "-m", "absent.gguf", *flags], capture_output=True, text=True)
    assert result.returncode
    return result.stderr


def test_each_option_is_a_load_setting_and_reaches_the_record():
    given = {
        "moe_cache_hybrid": True,
        "moe_cache_upload_mib": 3,
        "moe_ram_mib": 1.5,
        "moe_pinned_mib": 0,
    }
    settings = LoadSettings(**given, moe_cache_profile="naïve.moeprof")
    options = loading.Options(settings, loading.PrefillRates(1, 2, 3, 4))
    assert set(dir(options.record)) - SETTINGS.keys() == {"prefill_rates"}
    assert {name: getattr(options.record, name) for name in given} == given
    assert ffi.string(options.record.moe_cache_profile).decode() == "naïve.moeprof"
    assert options.record.prefill_rates.batch_gbps == 3
    assert loading.Options(LoadSettings()).record.moe_cache_upload_mib == LoadSettings().upload_mib


def test_the_servers_own_flags_fill_the_options(tiny, emulate, known_rates, monkeypatch, tmp_path):
    emulate()
    monkeypatch.setattr(Planned, "prefill_rates", loading.PrefillRates(1e-9, 24, 80, 30))
    flags = "--moe-cache-mib 0.7 -c 256 -t 1 --drafter ngram"
    flags += f" --moe-cache-profile {tmp_path}/a.moeprof"
    command, environment = server_command.launch([str(tiny("qwen3moe")), *flags.split()])
    assert not [name for name in environment.keys() - os.environ.keys() if "LLAMA" in name]
    assert "1e-09,24,80,30" in command and "--spec-llamahybrid" in command
    assert not {"--override-kv", "--chat-template"} & {*command}
    with http_server(command, env=environment, stderr=subprocess.DEVNULL) as url:
        complete(url, prompt=list(range(100)), n_predict=1)
        counts = metrics(url)
    # By these rates no prefill offload pays, so only the warm-up for the reply fills the slots.
    n_uploaded = counts["moe_cache_uploaded_bytes_total"] / fixtures.EXPERT_BYTES
    assert 0 < n_uploaded < 1.25 * counts["moe_cache_slots"]
    assert (tmp_path / "a.moeprof").exists()


@pytest.mark.parametrize(
    "given",
    [
        {"moe_cache_mib": 1, "moe_cache_hybrid": True, "moe_cache_cpu_share": 0.5},
        {"moe_cache_mib": 1, "moe_cache_cpu_share": 0.5, "moe_ram_mib": 1},
        {"moe_cache_mib": 1, "moe_cache_cpu_share": 0.5, "moe_cache_upload_mib": 1},
        {"moe_cache_mib": 0, "moe_cache_hybrid": True},
        {"moe_cache_mib": 0, "moe_cache_profile": "a"},
    ],
)
def test_both_refuse_the_same_options_in_their_own_spelling(given):
    with pytest.raises(ValueError) as error:
        loading.check(LoadSettings(**given))
    flags = [word for flag in setting_flags.spell(given) for word in flag]
    assert str(error.value).replace("moe_", "--moe_").replace("_", "-") in refusal(*flags)


@pytest.mark.parametrize(
    "flags",
    [
        "--moe-ram-mib -1",
        "--moe-pinned-mib 1x",
        "--moe-prefill-rates 1,2,3",
        "--moe-prefill-rates 0,1,1,1",
    ],
)
def test_a_wrong_value_of_a_flag_is_named(flags):
    assert f'"{flags.split()[0]}": it must be' in refusal(*flags.split())


# It mentions tool_calls, and writes none.
TEMPLATE = """{# no tool_calls #}{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}\
{% if add_generation_prompt %}({{ reasoning_effort }})[assistant]{% endif %}"""
QUESTION = {"role": "user", "content": "Hi"}
CALL = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
PAST = [
    {"role": "assistant", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "7"},
]
TOOL = {"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}


def test_both_teach_a_template_tool_calls_and_read_the_effort_alike(serve, load, tmp_path):
    write_model(
        path := tmp_path / "model.gguf",
        fixtures.SHAPES["qwen3moe"],
        add_vocabulary=lambda writer, size: add_byte_vocabulary(writer, size, template=TEMPLATE),
    )
    template = Template(load(path)._model)

    def in_python(**request):
        return ChatSession(template, ChatRequest(template, **request).for_template).facts["prompt"]

    with serve(path, "-c", 512) as url:
        for shown, request in {
            "[user]Hi(high)": {"messages": [QUESTION], "reasoning_effort": "high"},
            "[user]Hi(none)": {"messages": [QUESTION], "reasoning_effort": "none"},
            "To use a tool": {"messages": [QUESTION], "tools": [TOOL]},
            '<tool_call>[{"name": "look"': {"messages": [QUESTION, *PAST]},
        }.items():
            prompt = exchange(url, "apply-template", request)[1]["prompt"]
            assert shown in prompt and prompt == in_python(**request)
        request = {"messages": [QUESTION], "reasoning_effort": "hihg"}
        status, reply = exchange(url, "v1/chat/completions", request)
    with pytest.raises(ValueError, match="reasoning_effort must be one of") as error:
        in_python(**request)
    assert status == 400 and reply["error"]["message"] in str(error.value)
