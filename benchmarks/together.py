"""Modelled: four replies of the Qwen3.6 shape in one batch, as the server runs them, against one."""

from statistics import median
from typing import Any

import shared

from llamahybrid import Llama
from llamahybrid._native import devices, llama
from llamahybrid._tools.bench.runs import Bench, sample_tokens

N_REPLIES, N_SETTLING, N_TIMED, APART = 4, 48, 48, 1000


class WithSlots(Llama):
    def _prepare_context(self, params: Any) -> None:
        params.n_seq_max, params.kv_unified = N_REPLIES, False


def total_speed(llm: Llama, n_replies: int) -> float:
    """Each reply has its own text."""
    tokens, seconds = sample_tokens(llm, APART * N_REPLIES), []
    llama.llama_memory_clear(llama.llama_get_memory(llm.ctx), True)
    batch = llama.llama_batch_init(n_replies, 0, 1)
    batch.n_tokens = n_replies
    for position in range(N_SETTLING + N_TIMED):
        for reply in range(n_replies):
            batch.token[reply], batch.pos[reply] = tokens[APART * reply + position], position
            batch.n_seq_id[reply], batch.seq_id[reply][0], batch.logits[reply] = 1, reply, True
        start = devices.now()
        assert llama.llama_decode(llm.ctx, batch) == 0
        llama.llama_synchronize(llm.ctx)
        seconds.append(devices.now() - start)
    llama.llama_batch_free(batch)
    return n_replies / median(seconds[N_SETTLING:]) * shared.QWEN_SCALE


for machine in ("rtx5060ti-pcie3", "rtx5060ti-pcie3-cautious"):
    shared.emulate(machine)
    settings = Bench({"model_path": shared.qwen()}, shared.QWEN_EXPERT_MIB).candidates("hybrid")[2]
    with WithSlots(
        shared.qwen(), n_ctx=1024, draft=None, use_mmap=True, verbose=False, **settings
    ) as llm:
        llm.eval(sample_tokens(llm, 128))  # which fills the cache
        one, several = total_speed(llm, 1), total_speed(llm, N_REPLIES)
    print(f"{machine}: {several:.1f} tokens/s against {one:.1f}, {several / one:.2f}x", flush=True)
