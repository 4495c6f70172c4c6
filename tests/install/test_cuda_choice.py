"""Which GPU backend a build takes, and what a user is told when their GPU cannot be used."""

import os
import shutil
import subprocess
import sys

import pytest
from support import ROOT
from support.nvidia import write_nvidia_smi

from buildsystem import backend, cuda, cuda_wheels, gpu
from llamahybrid._native import backends
from llamahybrid._planning.gpu_advice import unused_gpu
from llamahybrid._planning.machine import Machine

OLD_CARD = {"name": "GeForce GTX 1070", "capability": "6.1"}
OLD_DRIVER = {"driver": "551.23"}

pytestmark = pytest.mark.usefixtures("bare_machine")


@pytest.fixture
def card(tmp_path):
    return lambda **facts: write_nvidia_smi(tmp_path / "bin", **facts)


@pytest.fixture
def toolkit(tmp_path):
    (tmp_path / "include").mkdir()
    for header in ("cublas_v2.h", "nvml.h"):
        (tmp_path / "include" / header).touch()
    return write_nvcc(tmp_path / "bin/nvcc", "12.4.131")


def write_nvcc(path, version):
    release = version.rpartition(".")[0]
    path.write_text(
        f"#!/bin/sh\necho Cuda compilation tools, release {release}, V{version} sm_61 sm_89\n"
    )
    path.chmod(0o755)
    return path


def downloads():
    to_build = backend.get_requires_for_build_wheel({})
    to_run = backend.dynamic_metadata({"dependencies": []}, None)["dependencies"]
    return [name for name in to_build + to_run if "cuda" in name or "nvidia" in name]


def test_a_machine_without_nvidia_downloads_none_of_it():
    assert downloads() == [] and gpu.choose({}).defines["GGML_CUDA"] == "OFF"


def test_a_driver_alone_gets_the_wheels_and_its_cards_code(card):
    card(capability="12.0")
    assert downloads() == cuda_wheels.TO_BUILD + cuda_wheels.TO_RUN
    assert gpu.choose({}).defines[cuda.ARCHITECTURES] == "120-real"


@pytest.mark.parametrize("facts", [{}, OLD_CARD, OLD_DRIVER])
def test_a_system_toolkit_wins(facts, card, toolkit):
    card(**facts)
    assert downloads() == [] and gpu.choose({}).defines["CMAKE_CUDA_COMPILER"] == str(toolkit)


def test_a_toolkit_that_lacks_the_card_is_passed_over_aloud(card, toolkit):
    card(capability="12.0")
    assert (choice := gpu.choose({})).uses_wheels and str(toolkit) in choice.reason


@pytest.mark.parametrize("version", ["13.1.115", "13.2.51", "13.2.78", "13.2.86"])
def test_an_nvcc_that_miscompiles_is_passed_over_aloud(version, card, toolkit):
    card()
    write_nvcc(toolkit, version)
    choice, is_bad = gpu.choose({}), version in ("13.2.51", "13.2.78")
    assert bool(downloads()) == choice.is_warning == (f"is {version}" in choice.reason) == is_bad


@pytest.mark.parametrize("version", [*cuda.MISCOMPILING, "13.2.86"])
def test_such_an_nvcc_is_refused_if_the_user_names_it(version, tmp_path):
    (tmp_path / "FindCUDAToolkit.cmake").write_text(f"set(CUDAToolkit_VERSION {version})")
    command = ["cmake", "-DGGML_CUDA=ON", f"-DCMAKE_MODULE_PATH={tmp_path}", "-P"]
    result = subprocess.run([*command, ROOT / "cmake/cuda.cmake"], capture_output=True, text=True)
    assert bool(result.returncode) == ("gibberish" in result.stderr) == (version != "13.2.86")


@pytest.mark.parametrize(
    "arguments", ["-DGGML_CUDA=off", "-DGGML_VULKAN:BOOL=1", "-DCUDAToolkit_ROOT=/opt/cuda"]
)
def test_cmake_args_win(arguments, card, monkeypatch):
    card(**OLD_DRIVER)
    monkeypatch.setenv("CMAKE_ARGS", arguments)
    assert downloads() == []


@pytest.mark.parametrize(
    ("facts", "cure"), [(OLD_CARD, "GTX 1070 is too old.*VULKAN"), (OLD_DRIVER, "update it to 580")]
)
def test_what_is_too_old_gets_its_cure_from_the_build_and_from_doctor(facts, cure, card):
    card(**facts)
    with pytest.raises(SystemExit, match=cure) as refusal:
        downloads()
    assert "\n" not in str(refusal.value)
    assert unused_gpu(Machine.here().gpus).split(", as ", 1)[1] in str(refusal.value)


@pytest.mark.parametrize(
    ("has_driver", "problem", "cure"),
    [
        (True, None, "this build has no CUDA: install llamahybrid again"),
        (True, "libcublas.so.13: cannot open", 'pip install "nvidia-cublas'),
        (False, "libcuda.so.1: cannot open", "finds no NVIDIA driver"),
    ],
)
def test_doctor_names_what_keeps_the_gpu_unused(has_driver, problem, cure, card, monkeypatch):
    if has_driver:
        card()
    monkeypatch.setattr(backends, "problems", lambda: {"CUDA": problem} if problem else {})
    assert cure in unused_gpu(Machine.here().gpus)


@pytest.mark.parametrize(
    ("built", "usable"),
    [
        ("89-real", True),
        ("86-real", True),
        ("75-real", False),
        ("75-virtual", True),
        ("120a-real", False),
    ],
)
def test_a_backend_built_for_another_card_is_not_used(built, usable, card, tmp_path):
    card(capability="8.9")
    (tmp_path / "cuda-architectures.txt").write_text(built)
    problem = backends._unbuilt_card(backends.Backend("CUDA", tmp_path / "libggml-cuda.so"))
    assert (problem is None) == usable


def test_a_plugin_of_another_release_is_named_and_not_loaded(tmp_path):
    (folder := tmp_path / "llamahybrid_cuda").mkdir()
    (folder / "libggml-cuda.so").touch()
    (folder / "pin.json").write_text("{}")
    code = "from llamahybrid._native import backends; print(backends.problems())"
    said = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert "plug-in of another release" in said


def test_ggml_cuda_still_logs_what_gpu_check_counts():
    source = (ROOT / "vendor/src/vendor/llama.cpp/ggml/src/ggml-cuda/ggml-cuda.cu").read_text()
    for words in ("warmup complete", "CUDA Graph id", "warmup reset", "GGML_CUDA_GRAPH_DEBUG"):
        assert words in source and words in (ROOT / "scripts/on_gpu.py").read_text()


@pytest.fixture(scope="module")
def configure(tmp_path_factory):
    wheels = ROOT / "build/cuda-wheels"
    if not wheels.exists():
        partial = tmp_path_factory.mktemp("wheels")
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--target", partial]
        subprocess.run([*install, *cuda_wheels.TO_BUILD], check=True)
        shutil.move(partial, wheels)

    def run(folder, **variables):
        defines = ["-DGGML_CUDA=ON", f"-D{cuda.WHEELS}=ON", f"-D{cuda.ARCHITECTURES}=89-real"]
        return subprocess.run(
            ["cmake", "-S", ROOT, "-B", folder, "-GNinja", "-DCMAKE_BUILD_TYPE=Release", *defines],
            env=os.environ | {"LLAMAHYBRID_CUDA_WHEELS_PATH": str(wheels)} | variables,
            capture_output=True,
            text=True,
        )

    return run


def test_cuda_configures_from_the_wheels_alone(configure, tmp_path):
    result = configure(tmp_path / "build")
    assert result.returncode == 0, result.stderr
    rules = (tmp_path / "build/build.ninja").read_text()
    link = rules.split("build bin/libggml-cuda.so:")[1].split("\n\n")[0]
    assert (
        "fattn" in link
        and "cuda-toolkit/lib/libcublas.so" in link
        and "/usr/local/cuda" not in link
    )
    (rpath,) = [word for word in link.split() if word.startswith("-Wl,-rpath,")]
    assert "nvidia/cu13/lib" in rpath and str(tmp_path) not in rpath
    shutil.rmtree(tmp_path / "build")


def test_a_compiler_that_nvcc_refuses_gets_one_sentence(configure, tmp_path):
    (future := tmp_path / "g++").write_text('#!/bin/sh\nexec g++ -U__GNUC__ -D__GNUC__=99 "$@"\n')
    future.chmod(0o755)
    said = configure(tmp_path / "build", CUDAHOSTCXX=str(future)).stderr
    (sentence,) = [line for line in said.splitlines() if "llamahybrid: nvcc" in line]
    assert "unsupported GNU version" in sentence and "name it in CXX" in sentence
    shutil.rmtree(tmp_path / "build")
