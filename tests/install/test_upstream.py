"""What we rely on in upstream's private code, and the order of our own C++."""

import re

import pytest
from support import LLAMA_CPP, ROOT

from buildsystem import check_layers, patch_owners
from buildsystem.check_layers import CSRC
from llamahybrid._settings.limits import OFFLOAD_BATCH

TABLE = (ROOT / "docs/upstream.md").read_text(encoding="utf-8")
GGML = LLAMA_CPP / "ggml"


def source(path):
    return path.read_text(encoding="utf-8")


def test_the_table_names_each_private_header_and_only_tests_that_exist():
    ours = check_layers.includes(CSRC)
    public = {path.name for folder in (LLAMA_CPP, GGML) for path in folder.glob("include/*")}
    included = {name for names in ours.values() for name in names}
    private = included - ours.keys() - public - {"machines.inc"}
    assert private == set(re.findall(r"`([\w/-]+\.(?:h|hpp|cuh))`", TABLE)) - public
    tests = "".join(map(source, (ROOT / "tests").rglob("test_*.py")))
    for row in re.findall(r"(?m)^\| .*", TABLE)[1:]:
        guards = re.findall(r"`(test_\w+)`", row)
        assert guards and all(f"def {name}(" in tests for name in guards), row


def test_ggml_leaves_our_flag_bits_alone():
    marks = re.findall(r"= 1 << (\d+)", source(CSRC / "graph/tensor_marks.hpp"))
    body = re.search(r"(?s)enum ggml_tensor_flag \{(.*?)\}", source(GGML / "include/ggml.h"))[1]
    flags = [each for each in re.sub("//.*", "", body).split(",") if each.strip()]
    theirs = [int(flag.split("=")[1]) for flag in flags]  # any other spelling needs a look, too
    assert len(marks) == 3 and 0 < max(theirs) < 1 << min(map(int, marks))
    assert re.search(r"int32_t +flags;", source(GGML / "include/ggml.h"))


def test_ggml_leaves_room_for_the_routing_hint():
    def body(name):
        return re.search(
            rf"(?ms)^struct ggml_tensor \* {name}\(.*?^\}}", source(GGML / "src/ggml.c")
        )[0]

    (ours,) = re.findall(r"ROUTED_IDS_SOURCE = (\d+)", source(CSRC / "graph/routing_hint.hpp"))
    assert max(re.findall(r"src\[(\d+)\] =", body("ggml_mul_mat_id"))) < ours
    assert "GGML_OP_RESHAPE" in body("ggml_reshape_2d") and "op_params" not in body(
        "ggml_reshape_2d"
    )


@pytest.mark.parametrize("backend", ["ggml-cuda/ggml-cuda.cu", "ggml-vulkan/ggml-vulkan.cpp"])
def test_ggml_offloads_from_the_batch_that_we_assume(backend):
    defaults = re.findall(r'"GGML_OP_OFFLOAD_MIN_BATCH"\W+(\d+)', source(GGML / "src" / backend))
    assert defaults == [str(OFFLOAD_BATCH)]


def test_the_private_names_of_llama_cpp_python_are_there():
    """We assign to several of them, which would do nothing in silence once they were renamed."""
    layer = "".join(map(source, (ROOT / "vendor/src/llama_cpp").glob("*.py")))
    rows = "".join(re.findall(r"(?m)^\| Python's (.*?) \|", TABLE))
    names = {each.split(".")[-1].removeprefix("_Llama") for each in re.findall("`(.*?)`", rows)}
    assert len(names) > 10
    for name in names:
        assert re.search(rf"(?m)(^ *|self\.){name}(:.*)? =|(def|class) {name}\b", layer), name


def test_each_patch_says_why_it_exists_and_stays_small():
    for patch in (ROOT / "patches").glob("*.patch"):
        why, _, changes = source(patch).partition("--- a/")
        assert why.strip() and 0 < len(re.findall(r"(?m)^\+(?!\+\+ b/)", changes)) <= 150, (
            patch.name
        )


UPSTREAM = [f"line {number}\n" for number in range(20)]
OWNED = {"1": {"+one {\n", "+}\n"}, "2": {"+two {\n", "+}\n", "-line 15\n"}}
PATCHED = [*UPSTREAM[:3], "one {\n", "}\n", "two {\n", "}\n", *UPSTREAM[3:15], *UPSTREAM[16:]]


def refreshed(edited, chosen=None):
    patch_owners.assign(lines := patch_owners.compared(UPSTREAM, edited), OWNED, chosen)
    diffs = patch_owners.diffs("file", lines)
    return {name: patch_owners.changed_lines(diff, "file") for name, diff in diffs.items()}


def test_patches_that_share_a_file_keep_their_lines():
    assert refreshed(PATCHED) == refreshed(PATCHED, "3") == OWNED
    inside = [*PATCHED[:6], "new\n", *PATCHED[6:]]
    assert refreshed(inside) == OWNED | {"2": OWNED["2"] | {"+new\n"}}
    apart = [*PATCHED, "new\n"]
    assert refreshed(apart, "3") == OWNED | {"3": {"+new\n"}}
    with pytest.raises(patch_owners.NoOwnerError, match="new"):
        refreshed(apart)


@pytest.mark.parametrize(
    ("files", "fault"),
    [
        ({"cache/a.cpp": "cpu/b.hpp", "cpu/b.hpp": "ggml.h"}, None),
        ({"cpu/a.cpp": "emulator/b.hpp", "emulator/b.hpp": "ggml.h"}, "not in an earlier layer"),
        ({"cache/a.cpp": "draft/b.hpp", "draft/b.hpp": "ggml.h"}, "not in an earlier layer"),
        ({"cpu/a.cpp": "cpu/b.hpp", "cpu/b.hpp": "cpu/a.hpp", "cpu/a.hpp": "ggml.h"}, "circle"),
        ({"cpu/a.cpp": "b.hpp", "cpu/b.hpp": "ggml.h"}, "by its path"),
        ({"cpu/a.cpp": "../api/b.hpp"}, "by its path"),
        ({"loose.hpp": "ggml.h"}, "in no layer"),
    ],
)
def test_the_check_of_the_layers_finds_each_kind_of_fault(files, fault, tmp_path):
    for name, included in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f'#include "{included}"\n')
    found = list(check_layers.faults(tmp_path))
    assert [fault in each for each in found] == [True] * bool(fault)
