"""Measured on Granite: a drafter's clustered head against its full one. Takes the drafter's path."""

import sys
import time
from statistics import median

import shared

from llamahybrid import DraftConfig, Llama
from llamahybrid._drafting.neural import Neural

llm = Llama(shared.granite(), n_ctx=512, draft=sys.argv[1], verbose=False)
drafter = llm._drafters._own
assert isinstance(drafter, Neural) and llm.plan.features["clustered head"].active
network = drafter.network
heads = {"full": DraftConfig(mtp_cluster_vocab_threshold=None), "clustered": DraftConfig()}
seconds: dict[str, list[float]] = {name: [] for name in [*heads, "none"]}
for _ in range(4):
    for name in seconds:
        network.use_clusters(heads.get(name, DraftConfig()))
        llm.reset()
        for token in llm.tokenize(
            b"A model's own step comes between drafts, and empties the CPU's caches."
        ):
            llm.eval([token])
            state = drafter.states.get(llm.n_tokens - 1, llm.n_tokens)[:, : llm.n_embd()]
            network.forget_from(0)
            start = time.perf_counter()
            network.run(0, [token], state, outputs=name != "none")
            network.choices()
            seconds[name].append(time.perf_counter() - start)
step = {name: median(times) * 1e3 for name, times in seconds.items()}
print("ms a draft step, by head:", ", ".join(f"{name} {ms:.2f}" for name, ms in step.items()))
ratio = (step["full"] - step["none"]) / (step["clustered"] - step["none"])
print(f"the clustered head is {ratio:.1f}x as fast as the full one")
