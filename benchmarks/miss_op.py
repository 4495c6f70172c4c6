"""Measured: the CPU's fused op on cold Qwen3.6-shaped experts, against llama.cpp's chain of ops."""

import argparse
from statistics import median

import shared

from llamahybrid._native import kernels
from llamahybrid._native.rates import measure_cpu
from llamahybrid._planning.hardware import usable_cores

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("types", nargs="*", default=shared.TYPES, help="all quant types by default")
parser.add_argument("--kernels", choices=shared.WITHOUT_AVX512, help="llama.cpp's then use AVX2")
arguments = parser.parse_args()
if arguments.kernels:
    shared.avoid_avx512(arguments.kernels)
print(f"{kernels.in_use()}: 1 token (its share of the RAM's bandwidth), 4 tokens, 32 tokens")
for name in arguments.types:
    cells, kind = [], shared.TYPES[name]
    for n_tokens, n_rounds in ((1, 15), (4, 7), (32, 1)):
        rounds = measure_cpu(
            usable_cores(), n_tokens=n_tokens, n_rounds=n_rounds, types=(kind, kind)
        )
        cells.append(f"{median(r.fused_gbps / r.stock_gbps for r in rounds):.2f}x")
        if n_tokens == 1:
            gbps = median(r.read_gbps for r in rounds)
            cells.append(
                f"({median(r.fused_gbps / r.read_gbps for r in rounds):4.0%} of {gbps:.0f} GB/s)"
            )
    print(f"{name:8}", *cells, flush=True)
