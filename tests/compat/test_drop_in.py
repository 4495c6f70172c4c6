"""llama-cpp-python's names, arguments and lifetime."""

import inspect
import pickle
import warnings

import pytest
from support import LLAMA_CPP
from support.fixtures import split
from support.hub import mock_hub
from support.processes import run_command, run_python
from support.scripted import text_of

import llamahybrid
from llamahybrid import Llama
from llamahybrid._native import devices

(Stock,) = Llama.__bases__
METHODS = [
    name for name, _ in inspect.getmembers(Stock, inspect.isroutine) if not name.startswith("_")
]


@pytest.mark.parametrize("name", ["__init__", "__call__", *METHODS])
def test_signatures_only_add_keyword_arguments(name):
    planned = {"n_gpu_layers", "n_ctx", "n_batch", "n_ubatch", "flash_attn", "use_mmap", "seed"}
    planned |= {"verbose"}  # which by default prints the plan
    changed = {"__init__": planned, "embed": {"truncate"}}.get(name, ())

    def described(method):
        return [
            (p.name, p.kind, None if p.name in changed else p.default)
            for p in inspect.signature(method).parameters.values()
        ]

    def positional(parameters):
        return [each for each in parameters if each[1] is not inspect.Parameter.KEYWORD_ONLY]

    ours, theirs = described(getattr(Llama, name)), described(getattr(Stock, name))
    assert positional(ours) == positional(theirs) and all(each in ours for each in theirs)
    assert all(
        kind is inspect.Parameter.KEYWORD_ONLY and default is not inspect.Parameter.empty
        for _, kind, default in (each for each in ours if each not in theirs)
    )


def test_the_other_names_and_submodules_are_there():
    from llamahybrid.llama_chat_format import Llava15ChatHandler

    assert Llava15ChatHandler is llamahybrid.llama_chat_format.Llava15ChatHandler
    assert {
        "Llama",
        "Profile",
        "LlamaGrammar",
        "ChatCompletionRequestMessage",
        "llama_decode",
    } < set(llamahybrid.__all__)


def test_install_gives_ours_under_the_stock_name():
    code = """
import llamahybrid; llamahybrid.install(); llamahybrid.install()
import llama_cpp, llama_cpp.llama_types, llama_cpp._internals
from llama_cpp.llama import Llama
from llama_cpp.llama_tokenizer import LlamaTokenizer
assert llama_cpp.Llama is Llama is llamahybrid.Llama and LlamaTokenizer is llamahybrid.LlamaTokenizer
print(llama_cpp.__version__, bool(llama_cpp.llama_cpp._lib.llama_decode))
"""
    assert run_python(code, check=True).stdout == "0.3.38 True\n"


def test_a_late_install_says_so(tmp_path):
    (tmp_path / "llama_cpp.py").touch()
    assert (
        "comes too late"
        in run_python("import llama_cpp, llamahybrid; llamahybrid.install()", cwd=tmp_path).stderr
    )


@pytest.mark.parametrize("program", [["app.py"], ["-m", "app"]])
def test_run_starts_a_program_as_python_would(program, tmp_path):
    (tmp_path / "helper.py").write_text("from llama_cpp import Llama")
    (tmp_path / "app.py").write_text(
        "import sys, helper; print(__name__, sys.argv[1:], helper.Llama.__module__); sys.exit(3)"
    )
    result = run_command("run", *program, "-m", "--help", cwd=tmp_path)
    assert (result.stdout, result.returncode) == ("__main__ ['-m', '--help'] llamahybrid\n", 3)


def test_n_cpu_moe_keeps_experts_off_the_gpu(load, emulate):
    emulate()
    free = [devices.local_gpus()[0].free_bytes]
    for n_cpu_moe in (0, 40):
        load("mixed-types", n_cpu_moe=n_cpu_moe)
        free.append(devices.local_gpus()[0].free_bytes)
    assert (free[0] - free[1]) - (free[1] - free[2]) > 6 * 2**20


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"nctx": 9}, "no argument nctx.*did you mean n_ctx"),
        ({"n_batch": 8}, "makes prompts slow"),
        ({"rope_freq_base": 10000.0}, "trained with 10000000"),
    ],
)
def test_a_doubtful_argument_warns(arguments, message, load):
    with pytest.warns(UserWarning, match=message):
        load("qwen35moe", **arguments)


def test_what_frameworks_pass_in_vain_is_taken_quietly(load):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert (
            load(
                "qwen3moe", n_parts=-1, f16_kv=True, device=None, rope_freq_base=10000.0
            ).context_params.n_ctx
            == 1024
        )


def test_langchains_defaults_leave_the_model_its_own_rope(load):
    def ropes(**given):
        llm = load("qwen35moe", n_parts=-1, f16_kv=True, rope_freq_scale=1.0, **given)
        with pickle.loads(pickle.dumps(llm)) as copy:
            params = (each.context_params for each in (llm, copy))
            return {(each.rope_freq_base, each.rope_freq_scale) for each in params}

    assert ropes(rope_freq_base=10000.0) == {(0, 0)} and ropes(rope_freq_base=5e5) == {(5e5, 0)}


def test_every_call_after_close_raises(tiny):
    with Llama(tiny("qwen3moe"), verbose=False) as llm:
        tokenizer, stream = llm.tokenizer(), llm("x", stream=True)
    llm.close()
    calls = [
        llm.n_ctx,
        llm.n_vocab,
        llm.n_embd,
        llm.token_eos,
        llm.reset,
        llm.save_state,
        llm.sample,
        llm.cache_stats,
    ]
    calls += [
        lambda: llm("x"),
        lambda: llm.tokenize(b"x"),
        lambda: llm.detokenize([1]),
        lambda: llm.eval([1]),
        lambda: llm.ctx,
    ]
    for call in [
        *calls,
        lambda: tokenizer.encode("x"),
        lambda: tokenizer.decode([1]),
        lambda: next(stream),
    ]:
        with pytest.raises(RuntimeError, match="has been closed"):
            call()


def test_closing_from_a_callback_raises(load):
    llm = load("qwen3moe")
    with pytest.raises(RuntimeError, match="has been closed"):
        llm("x", logits_processor=[lambda _, scores: (llm.close(), scores)[1]])


def test_a_model_pickles(load):
    llm = load("qwen35moe", n_ctx=256, seed=5, chat_format="alpaca")
    copy = pickle.loads(pickle.dumps(llm))
    assert (copy.n_ctx(), copy.chat_format, text_of(copy("x"))) == (
        256,
        "alpaca",
        text_of(llm("x")),
    )


def test_a_vocabulary_alone_tokenizes(load):
    llm = load(LLAMA_CPP / "models/ggml-vocab-llama-spm.gguf", vocab_only=True)
    assert llm.detokenize(llm.tokenize(b"Hello World")) == b"Hello World"
    with pytest.raises(RuntimeError, match="vocab_only"):
        llm("x")


@pytest.mark.parametrize(
    ("size", "reason"),
    [
        (0, "empty"),
        (2, "not a GGUF"),
        (100, "truncated"),
        (100_000, "truncated"),
        (-10, "not within the file bounds"),
    ],
)
def test_a_truncated_model_gets_its_reason_and_prints_nothing(size, reason, tiny, tmp_path, capfd):
    (path := tmp_path / "cut.gguf").write_bytes(tiny("qwen3moe").read_bytes()[:size])
    with pytest.raises(ValueError, match=reason):
        Llama(path, verbose=False)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("pattern", ["*Q4*.gguf", "*Q4-00001-*"])
def test_from_pretrained_fetches_every_shard(pattern, tiny, load, tmp_path):
    files = {
        f"Q4/{path.name}": path for path in split(tiny("qwen3moe"), tmp_path / "model-Q4.gguf")
    }
    code = "import sys, llamahybrid; llm = llamahybrid.Llama.from_pretrained('a/b', sys.argv[1])"
    code += "; print(next(llm.generate([1], temp=0)))"
    with mock_hub(files | {"model-Q8.gguf": tiny("gpt-oss")}, tmp_path / "hub") as environment:
        online = run_python(code, pattern, env=environment)
        assert "Multiple files found" in run_python(code, "*.gguf", env=environment).stderr
    offline = run_python(code, pattern, env=environment | {"HF_HUB_OFFLINE": "1"})
    assert online.stdout == offline.stdout == f"{next(load('qwen3moe').generate([1], temp=0))}\n", (
        online.stderr + offline.stderr
    )
