"""Measured on Granite: a drafter's clustered head against its full one, in time and in choices.

Takes the drafter's path. The clusters are those that `draft train` or `draft cluster` left.
"""

import sys
import time
from statistics import median

import numpy as np
import shared

from llamahybrid import DraftConfig, Llama
from llamahybrid._drafting.neural import Neural
from llamahybrid._engine.sequence import TokenSequence
from llamahybrid._tools.training import clustering, prompts
from llamahybrid._tools.training.writer import Text, Writer

llm = Llama(shared.granite(), n_ctx=512, draft=sys.argv[1], verbose=False)
assert llm._drafters.own
drafter = llm._drafters.own.proposers[0]
assert isinstance(drafter, Neural) and llm.plan.features["clustered head"].active
network = drafter.network
heads = {
    "full": DraftConfig(mtp_cluster_vocab_threshold=None),
    "clustered": DraftConfig(),
    "one cluster": DraftConfig(mtp_cluster_topk=1),
}
seconds: dict[str, list[float]] = {name: [] for name in [*heads, "none"]}
for _ in range(8):
    for name in seconds:
        network.use_clusters(heads.get(name, DraftConfig()))
        llm.reset()
        for token in llm.tokenize(
            b"A model's own step comes between drafts, and empties the CPU's caches."
        ):
            llm.eval([token])
            state = drafter.states.get(llm.n_tokens - 1, llm.n_tokens)[:, : llm.n_embd()]
            network.cut(0, 0)
            start = time.perf_counter()
            network.run(0, 0, [token], state, outputs=name != "none")
            network.choices()
            seconds[name].append(time.perf_counter() - start)
step = {name: median(times) * 1e3 for name, times in seconds.items()}
print("ms a draft step, by head:", ", ".join(f"{name} {ms:.2f}" for name, ms in step.items()))
ratio = (step["full"] - step["none"]) / (step["clustered"] - step["none"])
print(f"the clustered head is {ratio:.1f}x as fast as the full one")


class Greedy(Text):
    def draw(self, sequence: TokenSequence) -> int:
        return int(self.rows[-1][2][0])


with Writer(shared.granite(), layers=[], verbose=False) as writer:
    rng = np.random.default_rng(0)
    texts = [Greedy(*writer._begin(prompt), [], rng) for prompt in prompts.held_out([])]
    for request in (requests := [text.request(None) for text in texts]):
        request.allowance = 128
        writer._engine.add(request)
    while any(request.is_wanted for request in requests):
        writer._engine.step()
    rows = [
        row
        for text in texts
        for row in text.rows[text.first_taught - 1 :]
        if row[2][0] != writer.token_eos()
    ]
assert network._clusters
states, tokens = (
    np.array([row[1] for row in rows], np.float32),
    np.array([row[2][0] for row in rows]),
)
kept = clustering.share_kept(network._clusters, states, tokens)
print(
    f"it keeps the top token of {kept:.1%} of {len(rows):,} states in replies to held-out prompts"
)
