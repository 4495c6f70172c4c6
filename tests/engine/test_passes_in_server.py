"""`serve` runs a long prompt layer by layer, with no flag for it."""

import json
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest
from support.probe import random_tokens
from support.processes import LLAMAHYBRID, complete, http_server, send

pytestmark = pytest.mark.extended

MODEL = "qwen35moe-large-experts"
FLAGS = "--moe-cache-hybrid --moe-cache-mib 24 -c 4096 -ub 32 -np 2 -kvu -ctk f32 -ctv f32 -fa on"
GREEDY = {"temperature": 0, "return_tokens": True}


def test_a_long_prompt_shows_progress_can_be_cancelled_and_starves_no_reply(tiny, load, emulate):
    short, prefix, long = random_tokens(20, 1), random_tokens(3000)[:100], random_tokens(3000)
    llm = load(MODEL, n_gpu_layers=0, flash_attn=True)
    expected = [
        list(islice(llm.generate(prompt, temp=0), count))
        for prompt, count in ((long[:300], 6), (short, 40))
    ]
    emulate(order="mixed")
    with http_server([*LLAMAHYBRID, "serve", "-m", tiny(MODEL), *FLAGS.split()]) as url:
        complete(url, prompt=prefix, n_predict=0, id_slot=0)
        request = {"prompt": long, "stream": True, "return_progress": True, "id_slot": 0}
        with send(url, "completion", request) as stream:
            events = (json.loads(line[6:]) for line in stream if line.startswith(b"data: "))
            progress = [event["prompt_progress"]["processed"] for event in islice(events, 4)]
        assert progress == sorted(set(progress)) and progress[-1] < 500  # all within one batch

        with ThreadPoolExecutor(2) as threads:
            again, other = threads.map(
                lambda request: complete(url, **request, **GREEDY),
                [
                    {"prompt": long[:300], "n_predict": 6, "id_slot": 0},
                    {"prompt": short, "n_predict": 40, "ignore_eos": True, "id_slot": 1},
                ],
            )
        assert [again["tokens"], other["tokens"]] == expected
        assert again["timings"]["cache_n"] == len(prefix)

        edited = [*long[:296], 7, 7]  # it goes on from a checkpoint inside the last pass
        reply = complete(url, prompt=edited, n_predict=6, id_slot=0, **GREEDY)
        assert reply["timings"]["cache_n"] > 200
        assert reply["tokens"] == list(islice(llm.generate(edited, temp=0), 6))
