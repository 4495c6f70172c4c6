"""Every kind of drafter drafts as llama.cpp's own does, and changes no text."""

import pickle

import pytest
from llamahybrid.llama_speculative import LlamaPromptLookupDecoding
from support import drafters
from support.drafters import drafts_of
from support.probe import random_tokens
from support.processes import complete, http_server
from support.scripted import GREEDY, NO_ENDING, Counter, text_of

from llamahybrid import DraftConfig
from llamahybrid._native import LIBRARY_FOLDER

PLAIN = {"max_tokens": 40, **GREEDY, **NO_ENDING}
FIXED = {"adaptive": False, "n_max": 3, "mtp_min_output_tokens": None}
SPEC_TYPES = {
    "mtp": "draft-mtp",
    "eagle3": "draft-eagle3",
    "dflash": "draft-dflash",
    "assistant": "draft-mtp",
}


@pytest.mark.parametrize("kind", SPEC_TYPES)
def test_drafts_equal_those_of_llama_cpp(kind, pair, load, tmp_path):
    (model, source), prompt, log = pair(kind), random_tokens(50), tmp_path / "log"
    flags = f"--spec-type {SPEC_TYPES[kind]} --spec-draft-n-max 3 --spec-draft-p-min 0 -c 512 -np 1 -fa off -lv 5"
    flags += " -ctk f32 -ctv f32 -ctkd f32 -ctvd f32 --no-warmup"
    command = [LIBRARY_FOLDER / "llama-server", "-m", model, *flags.split()]
    with (
        log.open("w") as stderr,
        http_server(command + ["-md", source] * (kind != "mtp"), stderr=stderr) as url,
    ):
        complete(
            url, prompt=prompt, n_predict=24, temperature=0, logit_bias=[[256, False], [258, False]]
        )
    theirs = drafters.logged_drafts(log)
    ours = [
        token
        for draft in drafts_of(load(model, draft=DraftConfig(source, **FIXED)), prompt)
        for token in draft
    ]
    assert len(set(ours[:30])) > 3 and ours[:30] == theirs[:30]


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("kind", [*SPEC_TYPES, "ngram", "model", "recurrent model"])
def test_the_text_is_that_of_no_drafter(kind, cached, pair, load, emulate):
    model, source = pair(kind)
    prompts = [start := random_tokens(20) * 30, [*start[:570], 5, 6], [9]]
    expected = [text_of(load(model, draft=None)(prompt, **PLAIN)) for prompt in prompts]
    if cached:
        emulate(order="mixed")
    cache = {"moe_cache_mib": 0.8} if cached and kind != "assistant" else {}
    llm = load(model, draft=DraftConfig(source, **FIXED), n_gpu_layers=-1, **cache)
    assert [text_of(llm(prompt, **PLAIN)) for prompt in prompts] == expected
    if kind == "ngram":  # it drafts only where the reply repeats itself
        llm([9], max_tokens=24, logit_bias={97: 100})
    assert llm.draft_stats().drafted
    assert not cache or llm.cache_stats().hits


@pytest.mark.parametrize("kind", ["mtp", "eagle3", "dflash", "assistant", "model"])
def test_a_drafter_keeps_in_step_through_reuse_and_saved_states(kind, pair, load):
    model, source = pair(kind)
    llm, fresh, restored = (load(model, draft=DraftConfig(source, **FIXED)) for _ in range(3))
    llm(random_tokens(100), **PLAIN)
    restored.load_state(pickle.loads(pickle.dumps(llm.save_state())))
    longer = [*llm._input_ids.tolist(), 7, 8]
    assert drafts_of(llm, longer) == drafts_of(fresh, longer) == drafts_of(restored, longer)
    fresh.reset()
    assert drafts_of(llm, edited := [*longer[:96], 1, 2, 3]) == drafts_of(fresh, edited)


def test_a_drafter_that_is_the_model_is_always_right(tiny, load):
    llm = load("qwen35moe", draft=DraftConfig(tiny("qwen35moe"), **FIXED))
    llm("x", **PLAIN)
    stats = llm.draft_stats()
    assert stats.accepted == stats.drafted > 20 and stats.accepted_by_position[0] == stats.steps


def test_ngram_continues_the_longest_match(load):
    llm = load("qwen3moe", draft="ngram")
    llm.eval([1, 2, 3, 4, 50, 51, 52, 9, 2, 3, 4, 60, 61, 1, 2, 3])
    lookup = llm._drafters.own.proposers[0]
    assert lookup.propose(None, 4, 3) == [50, 51, 52] and lookup.propose(None, 99, 3) == []


def test_auto_takes_the_mtp_block_where_there_is_one(load):
    assert (load("mtp").plan.drafter, load("qwen35moe").plan.drafter) == ("mtp", None)


def test_a_call_may_choose_another_drafter_or_none(load):
    llm = load("mtp", draft=DraftConfig(**FIXED))
    assert drafts_of(llm, "x") and not drafts_of(llm, "x", draft=None)
    assert {len(draft) for draft in drafts_of(llm, "x", draft=DraftConfig(n_max=1))} == {1}
    assert drafts_of(llm, "x", draft=DraftConfig(lambda _: [7, 7], n_max=2))[0] == [7, 7]


def test_prompt_lookup_works_on_a_recurrent_model_with_a_long_prompt(load):
    prompt = random_tokens(100) * 6
    llm = load("qwen35moe", draft_model=LlamaPromptLookupDecoding(max_ngram_size=1))
    counter = Counter(llm)
    assert text_of(llm(prompt, **PLAIN)) == text_of(load("qwen35moe")(prompt, **PLAIN))
    assert llm.draft_stats().drafted and counter.take() < 900


@pytest.mark.parametrize(
    ("model", "make", "message"),
    [
        ("qwen35moe", lambda _: "mtp", "has none"),
        ("qwen35moe", lambda _: "ngarm", "there is no file ngarm"),
        ("qwen35moe", lambda path: drafters.eagle3(path, width=128), "width of 128"),
        ("qwen35moe", lambda path: drafters.eagle3(path, layers=(1, 2, 9)), "reads layers"),
        ("qwen35moe", lambda path: drafters.eagle3(path, n_vocab=400), "vocabulary has 400"),
        ("qwen3moe", lambda path: drafters.eagle3(path, layers=(1, 2, 4)), "does not expose"),
        ("qwen3moe", drafters.assistant, "Gemma 4"),
    ],
)
def test_a_drafter_for_another_model_is_refused(model, make, message, load, tmp_path):
    with pytest.raises(ValueError, match=message):
        load(model, draft=make(tmp_path / "drafter.gguf"))
