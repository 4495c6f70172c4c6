"""The copy of the dense weights that a MoE model gets without a GPU."""

import dataclasses
import platform
import sys

import pytest
from gguf import GGMLQuantizationType as Type
from support import fixtures
from support.probe import EXACT, Probe, random_tokens, relative_error
from support.processes import run_python

from devtools.synthetic import write_model
from llamahybrid._formats.gguf_facts import read_facts

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="Arm repacks them")

Q8_0_MATRICES = ["token_embd", "attn_qkv", "attn_q", "attn_output", "ssm_out", "up_shexp"]
TYPES = {f"{name}.weight": Type.Q8_0 for name in Q8_0_MATRICES} | {"output.weight": Type.Q6_K}


def model_in(folder, types=TYPES, **changes):
    shape = dataclasses.replace(fixtures.SHAPES["mtp"], width=256, types=types, **changes)
    write_model(path := folder / "model.gguf", shape)
    return path


def logits_of(path, **settings):
    with Probe(path, **EXACT, **settings) as llm:
        return [llm.decode(random_tokens(size, size)) for size in (1, 2, 3, 4, 7, 40, 1)]


@pytest.mark.parametrize("n_vocab", [320, 323])
def test_the_copy_changes_only_the_rounding(n_vocab, tmp_path):
    path = model_in(tmp_path, n_vocab=n_vocab)
    errors = list(map(relative_error, logits_of(path), logits_of(path, use_mmap=False)))
    assert errors[0] > 0 and max(errors) < 1e-2


@pytest.mark.parametrize("settings", [{"use_mlock": True}, {"moe_ram_mib": 100, "use_mmap": True}])
def test_locked_weights_and_a_model_on_disk_get_none(settings, tmp_path):
    """F32 experts would round differently, as they use our op only when they are on disk."""
    path = model_in(tmp_path, TYPES | {"exps.weight": Type.Q8_0})
    found, expected = logits_of(path, **settings), logits_of(path, use_mmap=False)
    assert [each.tobytes() for each in found] == [each.tobytes() for each in expected]


MEMORY = """
import sys, psutil
from llamahybrid import Llama
llm = Llama(sys.argv[1], n_ctx=256, draft=None, verbose=False)
llm.eval(range(20))
llm.eval([1])
maps = psutil.Process().memory_maps()
print(sum(each.rss for each in maps if each.path == sys.argv[1]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's mappings")
def test_the_files_pages_leave_the_ram(tmp_path):
    path = model_in(tmp_path, n_vocab=200_000)
    head = read_facts(path).head.size
    assert int(run_python(MEMORY, path).stdout) < path.stat().st_size - 0.8 * head
