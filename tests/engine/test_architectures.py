"""Each way that llama.cpp builds an expert layer, on the small models of its test-llama-archs."""

import ctypes
import subprocess
import sys

import gguf
import numpy as np
import pytest
from support import LLAMA_CPP, drafters
from support.mappings import mapped_kib
from support.probe import EXACT, Probe, pass_facts, random_tokens, relative_error

from llamahybrid._engine.request import Client, Request
from llamahybrid._formats.files import write_sparse
from llamahybrid._formats.gguf_facts import read_facts
from llamahybrid._native import LIBRARY_FOLDER, kernels, llama
from llamahybrid._planning import hardware

# SiLU, biases, scales, and merged gate and up have larger models in test_cache_results.py.
KINDS = {
    "grok": "GELU",
    "smallthinker": "ReLU",
    "bailingmoe3": "a clamp after SiLU",
    "deepseek4": "a clamp before SiLU",
    "llama4": "the weight before the FFN",
    "deepseek2": "leading dense layers",
    "qwen4exp": "several residual streams",
}
TABLE = "per_layer_token_embd.weight"
BYPASSING = {"kimi-k3", "kimi-k31", "inkling2", "muse-spark", "refact"}
BATCHES = [
    [token % 100 for token in random_tokens(size, size)] for size in (1, 1, 3, 1, 7, 2, 1, 1)
]


@pytest.fixture(scope="module")
def generate(tmp_path_factory):
    """generate(pattern) gives the paths of the MoE models of those architectures."""
    program = tmp_path_factory.mktemp("generator") / "test-llama-archs"
    includes = [
        f"-I{LLAMA_CPP / name}" for name in ("include", "common", "src", "vendor", "ggml/include")
    ]
    libraries = [f"-lllamahybrid-{name}" for name in ("llama-common", "llama", "ggml", "ggml-base")]
    linking = [f"-L{LIBRARY_FOLDER}", f"-Wl,-rpath,{LIBRARY_FOLDER}", *libraries]
    source = LLAMA_CPP / "tests/test-llama-archs.cpp"
    subprocess.run(["c++", "-std=c++17", *includes, source, *linking, "-o", program], check=True)

    def models(pattern):
        folder = tmp_path_factory.mktemp("architectures")
        command = [program, "--arch", pattern, "--seed", "1", "--stdev", "0.2", "--out", folder]
        subprocess.run(command, cwd=LIBRARY_FOLDER, check=True, capture_output=True)
        for dense in folder.glob("*-dense.gguf"):
            dense.unlink()
        return sorted(folder.iterdir())

    return models


def run(path, **settings):
    with Probe(path, watch="ffn_moe_out", n_ctx=256, **EXACT | settings) as llm:
        return [(llm.decode(batch), llm.values) for batch in BATCHES], llm.cache_stats()


def fault_in(path):
    expected, _ = run(path, n_gpu_layers=0, offload_kqv=False)
    roomy = 3 * sum(read_facts(path).expert_bytes) / 2**20 + 1
    found, stats = run(path, moe_cache_mib=min(roomy, 63))  # a larger cache would start full
    errors = [
        relative_error(ours, theirs)
        for (logits, layers), (right_logits, right_layers) in zip(found, expected, strict=True)
        for ours, theirs in [
            (logits, right_logits),
            *((layers[name], right_layers[name]) for name in right_layers),
        ]
        if ours.any() or theirs.any()  # a router may choose no expert
    ]
    if not all(error < 2e-3 for error in errors):  # ggml takes GELU from a table of F16
        return f"an error of {max(errors)}"
    return None if stats.hits and stats.misses else f"{stats.hits} hits and {stats.misses} misses"


@pytest.mark.parametrize("architecture", KINDS, ids=KINDS.values())
def test_the_cache_gives_the_cpus_results(architecture, generate, emulate):
    emulate()
    (path,) = generate(f"^{architecture}$")
    assert fault_in(path) is None


def test_squared_relu_without_a_gate(emulate, tmp_path):
    """llama.cpp cannot save the one architecture that has it."""
    emulate()
    keys = {
        "block_count": 4,
        "feed_forward_length": [0, 32, 32, 0],
        "attention.head_count_kv": [2, 0, 0, 0],
    }
    keys |= {"expert_count": 8, "expert_used_count": 2, "attention.layer_norm_epsilon": 1e-6}
    keys |= dict.fromkeys(["expert_feed_forward_length", "expert_shared_feed_forward_length"], 32)
    keys |= {
        f"ssm.{key}": 4
        for key in ("conv_kernel", "inner_size", "state_size", "time_step_rank", "group_count")
    }
    shapes = {"token_embd": (320, 64), "output_norm": (64,), "blk.0.attn_norm": (64,)}
    shapes |= {f"blk.0.attn_{part}": (64, 64) for part in ("q", "k", "v", "output")}
    experts = {
        "attn_norm": (64,),
        "ffn_gate_inp": (8, 64),
        "ffn_up_exps": (8, 32, 64),
        "ffn_down_exps": (8, 64, 32),
    }
    experts |= {"ffn_up_shexp": (32, 64), "ffn_down_shexp": (64, 32)}
    shapes |= {f"blk.{layer}.{name}": shape for layer in (1, 2) for name, shape in experts.items()}
    shapes |= {"blk.3.attn_norm": (64,), "blk.3.ssm_in": (44, 64), "blk.3.ssm_conv1d": (36, 4)}
    shapes |= {"blk.3.ssm_norm": (4, 1), "blk.3.ssm_out": (64, 4)}
    given = {f"blk.3.ssm_{name}": -np.ones((4, 1), np.float32) for name in "ad"}
    given |= {f"blk.3.ssm_{k}.bias": np.ones(n, np.float32) for k, n in [("dt", 4), ("conv1d", 36)]}
    given |= {f"blk.{layer}.exp_probs_b.bias": np.zeros(8, np.float32) for layer in (1, 2)}
    assert (
        fault_in(drafters.write(tmp_path / "a.gguf", "nemotron_h_moe", keys, shapes, given=given))
        is None
    )


@pytest.mark.extended
def test_every_architecture_goes_through_the_cache(generate, emulate):
    emulate()
    with_experts = [path for path in generate(".*") if any(read_facts(path).expert_bytes)]
    paths = {path.name.removesuffix("-moe.gguf"): path for path in with_experts}
    faults = {name: fault for name, path in paths.items() if (fault := fault_in(path))}
    assert len(paths) > 60 and faults == dict.fromkeys(BYPASSING, "0 hits and 0 misses")


@pytest.mark.extended
@pytest.mark.parametrize("architecture", sorted(BYPASSING))
def test_a_cache_that_would_idle_is_not_planned(architecture, generate, load, emulate):
    emulate()
    (path,) = generate(f"^{architecture}$")
    with pytest.warns(RuntimeWarning) as caught:
        load(path, moe_cache_mib=8)
    assert any("will stand idle" in str(each.message) for each in caught)
    plan = load(path, n_cpu_moe=99, moe_cache_upload_mib=4).plan
    assert plan.placement == "layer-split" and "no cache can serve" in plan.reason


def with_quantised_experts(path):
    params = llama.llama_model_quantize_default_params()
    # The generator gives these norms two dimensions, so llama.cpp would quantise them too.
    params.tt_overrides = (llama.llama_model_tensor_override * 2)(
        (b"ple_norm", llama.GGML_TYPE_F32)
    )
    params.ftype, quantised = llama.LLAMA_FTYPE_MOSTLY_Q8_0, path.with_suffix(".q8.gguf")
    failed = llama.llama_model_quantize(bytes(path), bytes(quantised), ctypes.byref(params))
    return None if failed else quantised


def first_expert_layer(path):
    """Later layers would magnify a last-bit difference, as they round their inputs to 8 bits."""
    with Probe(path, watch="ffn_moe_out", n_ctx=256, **EXACT) as llm:
        llm.decode(BATCHES[4])
        name = next(iter(llm.values), None)
        return llm.values.get(name), (name, "CUSTOM") in llm.nodes


def with_large_table(path, table_bytes):
    """The n-gram table goes last, and the rows that it gains are a hole in the file."""
    reader, large = gguf.GGUFReader(path), path.with_suffix(".large.gguf")
    writer = gguf.GGUFWriter(large, "qwen4exp")
    for name, field in reader.fields.items():
        if not name.startswith(("GGUF.", "general.architecture")) and field.contents() != []:
            writer.add_key_value(name, field.contents(), *field.types)
    *others, table = sorted(reader.tensors, key=lambda each: each.name == TABLE)
    for tensor in others:
        writer.add_tensor_info(tensor.name, tensor.data.shape, tensor.data.dtype, tensor.n_bytes)
    shape = (table_bytes // table.data[0].nbytes, table.data.shape[1])
    writer.add_tensor_info(table.name, shape, table.data.dtype, table_bytes)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    parts = [large.read_bytes(), *(tensor.data.tobytes() for tensor in (*others, table))]
    start = b"".join(part + bytes(-len(part) % writer.data_alignment) for part in parts)
    write_sparse(large, start, len(start) + table_bytes)
    return large


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_qwen4s_table_counts_by_what_is_read_of_it(generate, emulate, monkeypatch):
    """It is 12 GiB, on a machine with 2 GiB."""

    def logits(model, **settings):
        with Probe(model, n_ctx=256, **EXACT, **settings) as llm:
            found = np.concatenate([llm.decode(batch) for batch in BATCHES])
            assert mapped_kib(model) < 64 << 10
            return found, llm.plan, llm.cache_stats()

    (path,) = generate("^qwen4exp$")
    expected, *_ = logits(path)
    large = with_large_table(path, 12 << 30)
    monkeypatch.setattr(hardware, "ram", lambda: hardware.Ram(*[2 << 30] * 3))
    mib = sum(read_facts(path).expert_bytes) / 2**20
    cache, disk = {"moe_cache_mib": 3 * mib + 1}, {"moe_ram_mib": 1.1 * mib + 0.1}
    for settings in ({}, disk, cache, cache | disk):
        if "moe_cache_mib" in settings:
            emulate()
        found, plan, stats = logits(large, **settings)
        assert relative_error(found, expected) < 2e-3
        assert (stats.hits > 0, stats.disk_reads > 0) == (
            "moe_cache_mib" in settings,
            "moe_ram_mib" in settings,
        )
        assert plan.memory["host"]["weights"] < 64 and "too short to pin" not in plan.reason
        assert "table of 12,288 MiB stays in the file, as a token reads only 4 rows" in plan.reason


@pytest.mark.extended
def test_every_architecture_runs_on_our_op_without_a_gpu(generate):
    errors = {}
    for path in filter(None, map(with_quantised_experts, generate(".*"))):
        found, by_our_op = first_expert_layer(path)
        if by_our_op:
            with kernels.stock():
                expected, _ = first_expert_layer(path)
            errors[path.name] = relative_error(found, expected) if expected.any() else found.any()
    assert len(errors) > 40 and "qwen4exp-moe.q8.gguf" in errors
    assert {name: error for name, error in errors.items() if not error < 1e-2} == {}


@pytest.mark.extended
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # of layers that our op cannot run
def test_every_architecture_gives_the_same_from_disk(generate):
    def logits(path, **settings):
        with Probe(path, n_ctx=256, **EXACT, **settings) as llm:
            found = np.concatenate([llm.decode(batch) for batch in BATCHES])
            return found, llm.cache_stats().disk_reads

    errors, n_reading = {}, 0
    for path in generate(".*"):
        if size := sum(read_facts(path).expert_bytes):
            found, n_reads = logits(path, moe_ram_mib=1.1 * size / 2**20 + 0.1)
            errors[path.name] = relative_error(found, logits(path)[0])
            n_reading += n_reads > 0
    assert n_reading > 50 and {k: error for k, error in errors.items() if not error < 2e-3} == {}


class Forced(Client):
    """It is told its tokens, and keeps their logits."""

    def __init__(self):
        self.found = []

    def draw(self, sequence):
        self.found.append(sequence.logits().copy())
        return 7


def forced(llm, prompts):
    """The logits after each prompt and two more tokens."""
    clients = [Forced() for _ in prompts]
    requests = [Request(np.intc(p), 3, c) for p, c in zip(prompts, clients, strict=True)]
    for request in requests:
        llm._engine.add(request)
    while not all(request.has_ended for request in requests):
        llm._engine.step()
    assert [request.error for request in requests] == [None] * len(prompts)
    return [client.found[-1] for client in clients]


@pytest.mark.extended
def test_every_architecture_gives_the_same_in_a_batch_and_from_the_prompt_cache(generate):
    errors, start = {}, list(range(1, 31))
    prompts = [[*start, *ending] for ending in ([4], [5, 6, 9], [8, 8])] + [start[::-1]]
    for path in generate(".*"):
        with Probe(path, n_ctx=256, n_parallel=2, **EXACT) as llm:
            if not llama.llama_get_memory(llm.ctx):  # a diffusion model or an encoder
                continue
            longer = [*prompts[0], 7, 7, 3]
            found = forced(llm, prompts) + forced(llm, [longer])
            for prompt, logits in zip([*prompts, longer], found, strict=True):
                llm.reset()
                llm.eval([*prompt, 7, 7])
                error = relative_error(logits, np.array(llm.eval_logits[0]))
                errors[path.name] = max(error, errors.get(path.name, 0))
    assert len(errors) > 60 and {k: error for k, error in errors.items() if not error < 2e-3} == {}


@pytest.mark.extended
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_every_architecture_that_runs_in_passes_gives_the_same_as_in_the_ordinary_order(generate):
    """From disk, as these models are too small for a cache that can lend."""
    prompt = [token % 100 for token in random_tokens(120)]

    def stop_midway(runner):
        if runner.share_done > 0.4:
            raise InterruptedError

    def logits(llm, *, is_stopped):
        llm.eval(prompt[:10])
        if is_stopped:
            runner, entries = llm._engine.runner, [(1, 0, at, False) for at in range(10, 110)]
            with pytest.raises(InterruptedError):
                runner.decode(entries, lambda: stop_midway(runner))
        return np.array(forced(llm, [prompt]) + forced(llm, [[*prompt[:-4], 3]]))

    errors = {}
    for path in generate(".*"):
        if size := sum(read_facts(path).expert_bytes):
            settings = {"n_ctx": 256, "n_ubatch": 32, "swa_full": False, **EXACT}
            settings["moe_ram_mib"] = 1.1 * size / 2**20 + 0.1
            with Probe(path, **settings) as llm, Probe(path, n_batch=32, **settings) as ordinary:
                if pass_facts(llm).are_possible:
                    found = logits(llm, is_stopped=True)
                    errors[path.name] = relative_error(found, logits(ordinary, is_stopped=False))
    assert len(errors) > 50 and "qwen4exp-moe.gguf" in errors
    assert {name: error for name, error in errors.items() if not error < 2e-3} == {}
