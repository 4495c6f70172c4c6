"""Runs ggml-cuda's own host code and kernels on the CPU. docs/cuda-on-cpu.md describes it."""
