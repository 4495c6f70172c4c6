"""No prompt is read twice, and what is reused gives the logits of a fresh read."""

import ctypes
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import fixtures
from support.calls import ONE_THREAD
from support.chats import NO_THINKING, QUESTION, object_of, prompt_of, tool
from support.drafters import drafts_of
from support.probe import EXACT, random_tokens, relative_error
from support.scripted import GREEDY, NO_ENDING, message_of, saying, text_of

from devtools import sessions
from llamahybrid import DraftConfig, Llama, llama_cpp

LETTERS = {"logit_bias": dict.fromkeys(range(ord("a"), ord("z") + 1), 50)}
ONE = {"max_tokens": 1, **NO_ENDING}
KINDS = {
    "attention": ("qwen3moe", {}),
    "recurrent": ("qwen35moe", {}),
    "recurrent, drafting": ("mtp", {"draft": DraftConfig(mtp_min_output_tokens=None)}),
    "window": ("gpt-oss", {"swa_full": False}),
    "full window": ("gpt-oss", {}),
    "little room": ("qwen35moe", {"prompt_cache_mib": 0.5}),
}


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def fresh_logits(llm, tokens):
    llm.reset()
    llm.eval(tokens)
    return np.array(llm.eval_logits[0])


@pytest.fixture(scope="module", params=KINDS)
def pair(request, tiny):
    name, arguments = KINDS[request.param]
    common = {"n_ctx": 1024, "n_batch": 64, "verbose": False, **ONE_THREAD, **EXACT}
    return [Llama(tiny(name), **common, **arguments) for _ in range(2)]


@settings(max_examples=10)
@given(
    st.lists(
        st.tuples(st.integers(0, 9), st.floats(0, 1.5), st.integers(0, 300)), min_size=4, max_size=7
    )
)
def test_any_session_gives_the_logits_of_a_fresh_read(pair, edits):
    (llm, fresh), texts = pair, [[1]]
    for number, (which, kept, added) in enumerate(edits):
        text = texts[which % len(texts)]
        prompt = (text[: 1 + int(kept * len(text))] + random_tokens(added, number))[:700]
        llm(prompt, max_tokens=5, **NO_ENDING)
        texts.append(llm._input_ids.tolist())
        assert relative_error(np.array(llm.eval_logits[0]), fresh_logits(fresh, texts[-1])) < 1e-4


@pytest.mark.parametrize("model", ["qwen3moe", "qwen35moe"])
def test_in_batches_of_one_token_they_are_the_same_bits(model, load):
    with pytest.warns(UserWarning, match="n_batch"):
        llm = load(model, n_batch=1, n_threads=1)
    first = random_tokens(270)
    llm(first, **ONE)
    llm(random_tokens(20, 1), **ONE)
    assert cached(llm(longer := [*first, 1, 2], **ONE)) == 270
    assert np.array_equal(llm.eval_logits[0], fresh_logits(llm, longer))


@pytest.fixture(scope="module")
def talker(tiny):
    settings = {"n_ctx": 4096, "flash_attn": True, **ONE_THREAD}
    with Llama(tiny("qwen-bytes"), draft=None, verbose=False, **settings) as llm:
        yield llm


@pytest.mark.parametrize("thinking", [pytest.param(False, marks=pytest.mark.extended), True])
@pytest.mark.parametrize("kind", sessions.KINDS[:-1], ids=lambda kind: kind.__name__)
def test_a_session_computes_little_more_than_is_new(kind, thinking, talker):
    talker.reset()
    options = {"max_tokens": 12, **LETTERS, **({} if thinking else NO_THINKING)}
    kind(session := sessions.Session(sessions.asking(lambda: talker, **options)))
    assert session.n_new <= session.n_computed <= 1.2 * session.n_new


def test_a_chat_format_gains_too(load):
    llm = load("qwen35moe", n_ctx=4096, chat_format="chatml")
    session = sessions.Session(sessions.asking(lambda: llm, max_tokens=20, **LETTERS))
    sessions.sub_agents_and_titles(session)
    assert session.n_computed <= 1.2 * session.n_new


def test_under_pressure_the_system_prompt_and_the_conversations_end_stay(load):
    llm, opening = load("qwen35moe", n_ctx=2048), [*random_tokens(300), 258]
    llm(opening, **ONE)
    checkpoint = llm.save_state().checkpoints[0][1].size
    llm = load("qwen35moe", n_ctx=2048, prompt_cache_mib=5 * checkpoint / 2**20)
    text = opening
    for turn in range(25):
        reply = llm([*text, *random_tokens(40, turn), 258, 1, 2], **ONE)
        assert cached(reply) >= len(text) * bool(turn)
        text = llm._input_ids.tolist()[:-2]  # the reply's header is not repeated
        assert llm._engine.prompt_cache.ram_bytes <= 5 * checkpoint
    assert cached(llm([*opening, *random_tokens(20, 99)], **ONE)) == len(opening)


def test_what_conversations_share_is_kept_once(load):
    llm, start = load("qwen3moe"), random_tokens(768)
    sizes = []
    for number in range(5):
        llm(start + random_tokens(20, number + 1), **ONE)
        llm([number], **ONE)
        sizes.append(llm._engine.prompt_cache.ram_bytes)
    assert sizes[-1] < 1.2 * sizes[0]
    assert cached(llm(start + random_tokens(20, 1), **ONE)) == 787


def test_reset_forgets_and_a_budget_of_0_keeps_nothing(load):
    usual, without = load("qwen3moe"), load("qwen3moe", prompt_cache_mib=0)
    for llm, between in [(usual, usual.reset), (without, lambda: None)]:
        llm(random_tokens(100), **ONE)
        llm(random_tokens(100, 1), **ONE)
        between()
        assert cached(llm(random_tokens(100), **ONE)) == 0


def test_the_plan_counts_it(load):
    plan = load("qwen35moe", prompt_cache_mib=100).plan
    assert plan.memory["host"]["prompt cache"] == 100 <= plan.memory["host"]["total"]
    assert load("qwen35moe").plan.memory["host"]["prompt cache"] >= 16


def test_the_drafter_comes_back_with_its_conversation(load):
    draft = DraftConfig(adaptive=False, n_max=3, mtp_min_output_tokens=None)

    def drafts(interruption):
        llm = load("mtp", draft=draft)
        llm(random_tokens(300), max_tokens=5, **GREEDY, **NO_ENDING)
        longer = [*llm._input_ids.tolist(), 7, 8]
        llm(interruption or longer[:-2], **ONE)
        found = drafts_of(llm, longer)
        assert llm._drafters.setup.network.length(0) > len(longer)
        assert (
            llama_cpp.llama_memory_seq_pos_min(llm._drafters.setup.network.context.memory, 0) == 0
        )
        return np.concatenate(found[:8])

    assert np.mean(drafts(random_tokens(50, 1)) == drafts(None)) > 0.8


def test_an_adapter_that_a_program_changes_gets_none_of_the_old_prompts(load, tmp_path):
    path = fixtures.write_lora(tmp_path / "a.gguf", "qwen3moe", {"blk.0.attn_q.weight": (128, 64)})
    llm, prompt, options = load("qwen3moe"), random_tokens(100), {**GREEDY, **NO_ENDING}
    plain = text_of(llm(prompt, **options))
    llm(random_tokens(50, 1), **ONE)
    adapters = (llama_cpp.llama_adapter_lora_p_ctypes * 1)(
        llama_cpp.llama_adapter_lora_init(llm.model, str(path).encode())
    )
    llama_cpp.llama_set_adapters_lora(llm.ctx, adapters, 1, (ctypes.c_float * 1)(1))
    expected = text_of(load("qwen3moe", lora_path=path)(prompt, **options))
    assert text_of(llm(prompt, **options)) == expected != plain
    llama_cpp.llama_set_adapters_lora(llm.ctx, adapters, 0, None)
    assert cached(reply := llm(prompt, **options)) == 99 and text_of(reply) == plain


def test_a_reply_in_unusual_tokens_is_reused(load):
    llm = load("qwen-chat", chat_format="chatml", n_threads=1)
    letters = [llm.tokenize(bytes([each]), add_bos=False)[0] for each in b"Hello there, my friend"]
    first = llm.create_chat_completion(QUESTION, **saying(llm, letters))
    n_held = llm.n_tokens
    again = [*QUESTION, first["choices"][0]["message"], {"role": "user", "content": "And?"}]
    assert cached(llm.create_chat_completion(again, max_tokens=1)) == n_held
    text = prompt_of(llm)
    assert "assistant\nHello there, my friend<|im_end|>" in text
    llm(text, **ONE)  # a completion is tokenised as it always was
    assert llm._input_ids.tolist() == llm.tokenize(text.encode(), special=True)


TOOLS = [tool("f", object_of(city={"type": "string"}, days={"type": "integer"}))]
CALL = '<tool_call>\n{"name": "f", "arguments": {"days":2,"city":"Rome"}}\n</tool_call>'


@pytest.mark.parametrize(
    ("arguments", "is_same"),
    [
        ({"city": "Rome", "days": 2}, True),
        ({"city": "Rome ", "days": 2}, False),
        ({"city": "Rome", "days": "2"}, False),
        ({"city": "Rome"}, False),
    ],
)
def test_a_call_that_is_rendered_otherwise_is_reused_only_if_it_is_the_same(
    arguments, is_same, load, tmp_path
):
    tags = ["<tool_call>", "</tool_call>"]
    path = fixtures.write_with_template(tmp_path / "a.gguf", "Qwen-Qwen2.5-7B-Instruct", tags)
    llm, messages = load(path, n_ctx=2048), QUESTION
    for _ in range(2):  # the second time, an earlier call has been put back too
        reply = message_of(llm.create_chat_completion(messages, tools=TOOLS, **saying(llm, CALL)))
        n_held, (call,) = llm.n_tokens, reply["tool_calls"]
        call["function"]["arguments"] = json.dumps(arguments)
        messages = [
            *messages,
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": "17"},
        ]
        llm("a request in between", **ONE)
        again = llm.create_chat_completion(messages, tools=TOOLS, max_tokens=1)
        assert (cached(again) == n_held) == (CALL in prompt_of(llm)) == is_same
        assert (json.dumps(arguments) in prompt_of(llm)) != is_same
