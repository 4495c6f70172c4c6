"""Measured: four awaited chats at once against the same four in turn, on Granite without a GPU."""

import asyncio
import time
from statistics import quantiles
from typing import Any

import shared

from llamahybrid import Llama

N_ROUNDS = 5
TOPICS = ("rain", "tides", "bread", "rust")
CHATS = [[{"role": "user", "content": f"Tell me all about {topic}."}] for topic in TOPICS]
OPTIONS: dict[str, Any] = {"max_tokens": 64, "temperature": 0}


async def n_tokens(chat: Any, *, stream: bool) -> int:
    usage = {"stream_options": {"include_usage": True}}
    reply = await llm.acreate_chat_completion(chat, stream=stream, **OPTIONS, **usage)  # type: ignore[call-overload]
    last = [chunk async for chunk in reply][-1] if stream else reply
    return int(last["usage"]["completion_tokens"])


async def tokens_a_second(*, at_once: bool, stream: bool) -> float:
    llm.reset()
    start, replies = time.perf_counter(), (n_tokens(chat, stream=stream) for chat in CHATS)
    counts = await asyncio.gather(*replies) if at_once else [await each for each in replies]
    return sum(counts) / (time.perf_counter() - start)


async def main() -> None:
    for name, stream in {"whole": False, "streamed": True}.items():
        rounds = [
            [await tokens_a_second(at_once=at_once, stream=stream) for at_once in (True, False)]
            for _ in range(N_ROUNDS)
        ]
        low, middle, high = quantiles(together / in_turn for together, in_turn in rounds)
        in_turn = quantiles(each[1] for each in rounds)[1]
        print(f"{name}: {middle:.2f}x {in_turn:.1f} tokens/s (quartiles {low:.2f} and {high:.2f})")


with Llama(shared.granite(), n_gpu_layers=0, verbose=False) as llm:
    asyncio.run(main())
