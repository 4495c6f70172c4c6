"""Measured: a batch call against a loop, over 16 short prompts, on Granite without a GPU."""

import time
from collections.abc import Callable
from statistics import quantiles
from typing import Any

import shared

from llamahybrid import Llama

N_ROUNDS = 9
TOPICS = (
    "rain tides bread rust sleep magnets yeast thunder glass comets bees echoes ice soap maps salt"
)
CHATS = [[{"role": "user", "content": f"Tell me about {topic}."}] for topic in TOPICS.split()]
OPTIONS: dict[str, Any] = {"max_tokens": 32, "temperature": 0}


def tokens_a_second(call: Callable[[], list[Any]]) -> float:
    llm.reset()
    start = time.perf_counter()
    n_tokens: int = sum(reply["usage"]["completion_tokens"] for reply in call())
    return n_tokens / (time.perf_counter() - start)


with Llama(shared.granite(), n_gpu_layers=0, verbose=False) as llm:
    ratios = [
        tokens_a_second(lambda: llm.create_chat_completions(CHATS, **OPTIONS))
        / tokens_a_second(lambda: [llm.create_chat_completion(each, **OPTIONS) for each in CHATS])
        for _ in range(N_ROUNDS)
    ]
print("{1:.2f}x a loop (quartiles {0:.2f} and {2:.2f})".format(*quantiles(ratios)))
