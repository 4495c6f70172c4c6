from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SAMPLES = ROOT / "tests/samples"
UPSTREAM = ROOT / "vendor/src"
LLAMA_CPP = UPSTREAM / "vendor/llama.cpp"
