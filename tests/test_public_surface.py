"""The manual's names and llama-cpp-python's are still there, and released states still load."""

import contextlib
import gzip
import importlib
import inspect
import io
import json
import pickle
import re
import shutil

import pytest
from support import SAMPLES
from support.processes import run_command
from support.scripted import GREEDY, NO_ENDING, Counter, text_of

import llamahybrid
from llamahybrid import DraftConfig, Llama, Profile
from llamahybrid._cli import main

SUBMODULES = "llama llama_cache llama_chat_format llama_cpp llama_grammar llama_speculative llama_tokenizer llama_types"
COMMANDS = [
    *("chat", "plan", "bench", "doctor", "run"),
    *(f"draft {name}" for name in ("train", "tune", "eval", "cluster")),
    *(f"profile {name}" for name in ("record", "show", "merge", "compare", "convert", "plot")),
]
JSON_COMMANDS = [
    "doctor",
    "plan -m m.gguf --moe-cache-mib 1",
    "bench -m m.gguf --expert-mib 1 -p 16 -n 4 -r 1 --placements layer-split hybrid",
    "profile record -m m.gguf --text a.txt -o a",
    "profile show -m m.gguf",
    "profile compare a -m m.gguf",
    "draft eval -m m.gguf --prompts 1 -n 20",
    "draft cluster -m m.gguf --minutes 0.02",
]
CHANGED = {"Llama.embed": {"truncate at 3 = True"}}  # on purpose; CHANGELOG.md has each
PROMPT, PLAIN = list(range(1, 40)), {"max_tokens": 20, **GREEDY, **NO_ENDING}


def public(thing):
    return [name for name in dir(thing) if not name.startswith("_")]


def printed_by(line):
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(SystemExit):
        main(line.split())
    return printed.getvalue()


def keys_in(value, path=""):
    if isinstance(value, list):
        return [key for each in value for key in keys_in(each, path)]
    if isinstance(value, dict):
        return [key for name, each in value.items() for key in keys_in(each, f"{path}/{name}")]
    return [path]


def names(load):
    llm = load("mtp", moe_cache_mib=1)
    things = {
        "Llama": llm,
        "Plan": llm.plan,
        "Feature": llm.plan.features["shared KV"],
        "CacheStats": llm.cache_stats(),
        "LayerStats": llm.cache_stats().layers[0],
        "DraftStats": llm.draft_stats(),
        "DraftConfig": DraftConfig(),
        "Profile": Profile([[1]]),
    }
    modules = [
        name for name in SUBMODULES.split() if importlib.import_module(f"llamahybrid.{name}")
    ]
    found = {name: public(thing) for name, thing in things.items()}
    return found | {"llamahybrid": llamahybrid.__all__, "submodules": modules}


def signatures(_):
    def described(function, with_defaults):
        for place, each in enumerate(inspect.signature(function).parameters.values()):
            default = "?" if not with_defaults else repr(each.default)
            where = "" if each.kind in (each.KEYWORD_ONLY, each.VAR_KEYWORD) else f" at {place}"
            yield each.name + where + ("" if each.default is each.empty else f" = {default}")

    methods = [name for name, _ in inspect.getmembers(Llama, inspect.isroutine) if name[0] != "_"]
    functions = {f"Llama.{name}": getattr(Llama, name) for name in ("__call__", *methods)}
    functions |= {
        "DraftConfig": DraftConfig.__init__,
        "Profile": Profile,
        "install": llamahybrid.install,
    }
    functions |= {"Profile.load": Profile.load, "Profile.save": Profile.save}
    found = {name: list(described(function, True)) for name, function in functions.items()}
    return found | {"Llama": list(described(Llama.__init__, False))}  # the planner has its defaults


def flags(_):
    helps = {command: printed_by(f"{command} --help") for command in COMMANDS}
    helps["serve"] = run_command("serve", "--help").stdout
    return {
        command: re.findall(r"(?m)(?:^ {0,2}|, +)(--?[a-z][\w-]*)", text.partition("example:\n")[0])
        for command, text in helps.items()
    }


def json_keys(load):
    llm = load("mtp")
    shutil.copy(llm.model_path, "m.gguf")
    with open("a.txt", "w") as file:  # noqa: PTH123
        file.write("Some text.")
    found = {line: keys_in(json.loads(printed_by(f"{line} --json"))) for line in JSON_COMMANDS}
    usage = {"stream": True, "stream_options": {"include_usage": True}}
    for name, options in {"whole": {}, "streamed": usage}.items():
        options = options | {"max_tokens": 2, "logit_bias": {97: 100}}
        completion = llm("a", **options)
        chat = llm.create_chat_completion([{"role": "user", "content": "a"}], **options)
        for kind, reply in {"completion": completion, "chat": chat}.items():
            found[f"{name} {kind}"] = keys_in(reply if name == "whole" else list(reply))
    return found


PARTS = [names, signatures, flags, json_keys]


@pytest.mark.parametrize("part", PARTS, ids=lambda part: part.__name__)
def test_nothing_that_was_released_is_gone(part, load, emulate, tmp_path, monkeypatch):
    emulate()
    monkeypatch.chdir(tmp_path)
    released, found = (
        json.loads((SAMPLES / "v1.surface.json").read_bytes())[part.__name__],
        part(load),
    )
    assert all(released[name] for name in released if name != "install")
    gone = {name: set(each) - set(found.get(name, ())) for name, each in released.items()}
    assert not {name: each for name, each in gone.items() if each - CHANGED.get(name, set())}


def unpickled(name):
    return pickle.loads(gzip.decompress((SAMPLES / name).read_bytes()))


@pytest.mark.parametrize(
    ("sample", "draft"), [("v1.state.pickle.gz", None), ("v1.drafted-state.pickle.gz", "mtp")]
)
def test_released_states_go_on_where_they_stopped(sample, draft, load):
    fixed = DraftConfig(draft, adaptive=False)
    llm, fresh = (load("mtp" if draft else "qwen35moe", draft=fixed) for _ in range(2))
    llm.load_state(state := unpickled(sample))
    longer, counter = [*state.input_ids[: state.n_tokens].tolist(), 7], Counter(llm)
    assert text_of(llm(longer, **PLAIN)) == text_of(fresh(longer, **PLAIN))
    assert counter.batches[0] == 1 and llm.draft_stats() == fresh.draft_stats()
    assert not draft or state.drafters["mtp"]
