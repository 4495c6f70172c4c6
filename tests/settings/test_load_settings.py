"""Python, the commands, the server and the manual agree on every load setting."""

import contextlib
import dataclasses
import inspect
import io
import json
import os
import re
import shlex
import subprocess
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st
from support.processes import complete, http_server, metrics, run_command, run_python

from devtools import settings_table
from llamahybrid import DraftConfig, Llama  # noqa: F401  (the printed call names them)
from llamahybrid._cli import main, server_command, server_flags, setting_flags
from llamahybrid._planning import costs
from llamahybrid._planning.machine import Machine
from llamahybrid._settings.load import LoadSettings


@pytest.fixture(autouse=True)
def a_small_card(emulate, monkeypatch):
    emulate(vram_mib=200)
    monkeypatch.setattr(
        Machine, "probe", lambda _: costs.Rates(29, 26, 18, 80, 7, 7, 448, 30, 1, 40)
    )


def plan_for(*flags):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        main(["plan", *map(str, flags), "--json"])
    return json.loads(printed.getvalue())


def served(*flags):
    """The plan, and llama-server's command line and environment."""
    with mock.patch.object(server_command, "print", create=True) as printing:
        command, environment = server_command.launch(list(map(str, flags)))
    return printing.call_args.args[0], command, environment


def test_the_signature_and_the_manual_follow_the_table():
    parameters = inspect.signature(Llama).parameters
    for field in dataclasses.fields(LoadSettings):
        assert parameters[field.name].default == field.default, field.name
    page = settings_table.PAGE.read_text(encoding="utf-8")
    assert settings_table.table() in page, "run python -m devtools.settings_table"
    assert all(f"`{name}`" in page for name in parameters.keys() - {"model_path", "kwargs"})


def test_the_flags_and_variables_are_the_servers_own():
    entries = re.split(r"\n(?=-)", run_command("serve", "--help").stdout)
    known = [(flag.spellings, [flag.variable]) for _, flag in setting_flags.FLAGS]
    for spellings, variables in (server_flags.VALUES | server_flags.SWITCHES).values():
        known.append((spellings.split(), variables.split()))
    for spellings, variables in known:
        if spellings[0] not in server_command.IN_THE_SERVERS_WORDS:
            theirs = [
                each
                for each in entries
                if {*re.split(r"[, ]+", each.split("\n")[0])} & {*spellings}
            ]
            text = "\n".join(theirs)
            assert all(re.search(rf"(^|\s){word}[,\s]", text) for word in spellings), spellings
            assert all(f"{name})" in text for name in filter(None, variables)), variables


OPTIONS = [
    ["--moe-cache-mib 1", "--moe-cache-mib 0.7", "--moe-cache-mib 0", "--moe-cache-mib 300"],
    ["--moe-cache-hybrid", "--no-moe-cache-hybrid", "--moe-cache-cpu-share 0.5"],
    ["--moe-cache-profile none", "--moe-cache-profile code", "--moe-cache-upload-mib 0.5"],
    ["-cmoe", "-ncmoe 2", "-ncmoe 70000", "-ngl 2", "-ngl 0", "-ngl all"],
    ["--drafter none", "--drafter ngram", "--spec-draft-n-max 0", "--spec-draft-n-max 4"],
    ["-c 512", "-ub 64", "-b 128", "-t 1", "-tb 1"],
    ["-ctk q8_0", "-ctk f32 -ctv f32", "-fa off", "-nkvo"],
    ["--no-op-offload", "--no-mmap", "--swa-full", "-ts 1", "--moe-ram-mib 1"],
]


@pytest.mark.extended
@settings(max_examples=12, suppress_health_check=list(HealthCheck))
@given(st.tuples(*(st.sampled_from(["", *choices]) for choices in OPTIONS)))
def test_what_plan_prints_starts_a_server_and_a_model_with_that_plan(tiny, flags):
    try:
        report = plan_for("-m", tiny("mtp"), *" ".join(flags).split())
    except SystemExit as refusal:
        assume("error: " not in str(refusal))
    expected = report["placement"], report["settings"]
    drafter = None if "--spec-draft-n-max 0" in flags else report["drafter"]
    plan, command, environment = served(*shlex.split(report["server"])[2:])
    assert (plan.placement, plan.settings) == expected
    with http_server(command, env=environment, stderr=subprocess.DEVNULL) as url:
        body = {"prompt": [1, 2, 3], "n_predict": 20, "grammar": "root ::= [a-z]{99}"}
        complete(url, **body)
        counts = metrics(url)
    assert (counts["moe_cache_slots"] > 0) == (plan.placement in costs.CACHES)
    assert ("--moe-cache-hybrid" in command) == (plan.placement == "hybrid")
    assert drafter == "ngram" or (counts["spec_decode_num_draft_tokens_total"] > 0) == bool(drafter)
    with eval(report["python"][:-1] + ", verbose=False)") as llm:
        assert (llm.plan.placement, llm.plan.settings, llm.plan.drafter) == (
            *expected,
            report["drafter"],
        )


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"MOE_CACHE_HYBRID": "1", "MOE_CACHE_MIB": "1"}, {"moe_cache_hybrid": True}),
        ({"MOE_CACHE_HYBRID": "0", "MOE_CACHE_MIB": "1"}, {"moe_cache_hybrid": False}),
        ({"CPU_MOE": "true"}, {"n_cpu_moe": 1024}),
        ({"CPU_MOE": "0", "CTX_SIZE": "768"}, {"n_cpu_moe": None, "n_ctx": 768}),
        ({"NO_KV_OFFLOAD": "1", "CACHE_TYPE_K": "Q8_0"}, {"offload_kqv": False, "type_k": 8}),
    ],
)
def test_the_plan_obeys_the_servers_variables(variables, expected, tiny, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(f"LLAMA_ARG_{name}", value)
    for found in (served("-m", tiny("mtp"))[0].settings, plan_for("-m", tiny("mtp"))["settings"]):
        assert {name: found.get(name) for name in expected} == expected


def test_flags_that_the_plan_does_not_know_reach_the_server_whole(tiny):
    plan, command, _ = served("-m", tiny("mtp"), "-tbd", 9, "--top-k", 3, "--n_cpu_moe", 4, "-cb")
    assert (
        "-tbd 9 --top-k 3 --n-cpu-moe 4 -cb" in " ".join(command)
        and plan.settings["n_cpu_moe"] == 4
    )


def test_an_unknown_flag_is_not_read_as_a_shorter_one(tiny):
    assert (
        "unrecognized arguments: -ctx" in run_command("chat", "-m", tiny("mtp"), "-ctx", 9).stderr
    )


def test_the_profile_none_keeps_no_file(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = [
        "--moe-cache-mib",
        "1",
        "--moe-cache-profile",
        "None",
        "--no-op-offload",
        "-ctk",
        "q8_0",
    ]
    assert not run_command(
        "chat", "-m", tiny("mtp"), "-p", "a", "-n", 3, *flags, errors="replace"
    ).returncode
    assert not [
        *tmp_path.rglob("*.moeprof"),
        *Path(os.environ["LLAMAHYBRID_CACHE"]).rglob("*.moeprof"),
    ]


def test_the_emulated_device_keeps_to_the_threads_given(tiny):
    code = "import sys, psutil, llamahybrid; before = psutil.Process().num_threads()\n"
    code += "llm = llamahybrid.Llama(sys.argv[1], n_threads=1, moe_cache_mib=1, verbose=False, "
    code += "moe_cache_profile=False)\n"  # whose saver sleeps on a thread of its own
    code += "llm('a', max_tokens=3); print(psutil.Process().num_threads() - before)"
    assert run_python(code, tiny("qwen3moe")).stdout == "0\n"
