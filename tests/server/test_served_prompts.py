"""The server reads no prompt twice, and what it reuses gives the logits of a fresh read."""

import functools
import json
import subprocess

import gguf
import pytest
from support import drafters, fixtures, vision
from support.probe import random_tokens
from support.processes import exchange, metrics
from support.protocols import CHATS, ROUTES
from support.reciter import Reciter
from support.served_prompts import (
    EXACT,
    PROBED,
    ask,
    assert_fresh,
    assert_reuses,
    assert_same,
    check_random_session,
    n_cached,
    post,
)

from devtools import sessions
from llamahybrid._native import LIBRARY_FOLDER

LETTERS = {"logit_bias": {str(token): 50 for token in range(ord("a"), ord("z") + 1)}}
BUDGET_MIB = 3
extended = functools.partial(pytest.param, marks=pytest.mark.extended)


@pytest.fixture(scope="module")
def url(serve, tiny, tmp_path_factory):
    """A recurrent model with M-RoPE, its MTP drafter and a vision file."""
    folder = tmp_path_factory.mktemp("prompts")
    flags = ["--mmproj", vision.write_encoder(folder / "vision.gguf"), "--slot-save-path", folder]
    with serve(tiny("qwen-bytes"), "-c", 4096, "-np", 3, "-kvu", *EXACT, *flags) as address:
        yield address


def test_any_session_gives_the_logits_of_a_fresh_read(url):
    assert check_random_session(url, seed=1, n_turns=6) > 200
    assert metrics(url)["spec_decode_num_draft_tokens_total"]


def _with_drafter(write, model="qwen3moe"):
    return lambda tiny, path: [tiny(model), "--drafter", write(path)]


SERVERS = {
    "attention": lambda tiny, _: [tiny("qwen3moe")],
    "slots apart": lambda tiny, _: [tiny("mtp"), "-np", 2, "-c", 2048],
    "one slot": lambda tiny, _: [tiny("mtp")],
    "window": lambda tiny, _: [tiny("gpt-oss"), "-ub", 32],
    "full window": lambda tiny, _: [tiny("gpt-oss"), "--swa-full"],
    "little room": lambda tiny, _: [tiny("mtp"), "--cache-ram", 0.7, "-np", 3, "-kvu"],
    "no room": lambda tiny, _: [tiny("qwen3moe"), "--cache-ram", 0],
    "ngram": lambda tiny, _: [tiny("qwen35moe"), "--drafter", "ngram", "-np", 3, "-kvu"],
    "eagle3": _with_drafter(drafters.eagle3),
    "eagle3, recurrent": _with_drafter(drafters.eagle3, "qwen35moe"),
    "dflash": _with_drafter(drafters.dflash),
    "model": _with_drafter(drafters.dense),
    "recurrent model": lambda tiny, _: [tiny("qwen35moe"), "--drafter", tiny("merged")],
    "assistant": lambda _, path: [
        drafters.gemma4(path.with_name("gemma.gguf")),
        *("-ub", 32, "--drafter", drafters.assistant(path)),
    ],
}


@pytest.mark.extended
@pytest.mark.parametrize("kind", SERVERS)
def test_so_it_does_with_each_kind_of_memory_and_drafter(kind, serve, tiny, tmp_path):
    model, *flags = SERVERS[kind](tiny, tmp_path / "drafter.gguf")
    with serve(model, "-c", 1024, *EXACT, *flags) as url:
        assert sum(check_random_session(url, seed) for seed in (2, 3)) > 500
        drafts = metrics(url)["spec_decode_num_draft_tokens_total"]
        assert drafts or "--drafter" not in flags or kind == "ngram"


@pytest.mark.extended
@pytest.mark.parametrize("kind", ["one slot", "model", "recurrent model"])
def test_the_drafter_comes_back_with_its_conversation(kind, serve, tiny, tmp_path):
    model, *flags = SERVERS[kind](tiny, tmp_path / "drafter.gguf")
    log, found = tmp_path / "log.txt", []
    flags += ["--no-adaptive-draft", "-np", 1, "-lv", 5, "--log-file", log]
    for interruptions in ([], [random_tokens(50, 1)]):
        with serve(model, "-c", 1024, *EXACT, *flags) as url:
            text = random_tokens(300) + ask(url, random_tokens(300), n_predict=1)["tokens"]
            for prompt in interruptions:
                ask(url, prompt, n_predict=1)
            assert n_cached(ask(url, [*text, 7, 8], n_predict=24)) == 300
        found.append(drafters.logged_drafts(log)[:20])
    assert sum(a == b for a, b in zip(*found, strict=True)) > 16


@pytest.mark.parametrize(
    "kind",
    [each if "sub" in each.__name__ else extended(each) for each in sessions.KINDS],
    ids=lambda kind: kind.__name__,
)
def test_a_session_computes_little_more_than_is_new(kind, url):
    asking = sessions.asking_server(functools.partial(post, url), max_tokens=12, **LETTERS)
    kind(session := sessions.Session(asking, seed=sessions.KINDS.index(kind)))
    assert 0.95 * session.n_new <= session.n_computed <= 1.2 * session.n_new


@pytest.mark.parametrize("n_requests", [3, 5])
def test_requests_that_arrive_together_read_what_they_share_once(n_requests, url):
    start = random_tokens(200, 50 + n_requests)
    prompts = [[*start, number, *random_tokens(300, 60)] for number in range(n_requests)]
    replies = ask(url, prompts, n_predict=1)
    assert sorted(map(n_cached, replies)) == [0] + [200] * (n_requests - 1)
    assert_fresh(url, replies[-1], prompts[-1], n_predict=1)


def test_a_prompt_that_is_not_to_be_cached_is_neither_reused_nor_kept(url):
    prompt = random_tokens(100, 70)
    asked = [{"cache_prompt": False}, {}, {"cache_prompt": False}, {}]
    assert [n_cached(ask(url, prompt, **each)) > 0 for each in asked] == [False] * 3 + [True]


def test_each_choice_can_be_continued(url):
    prompt = random_tokens(100, 71)
    for choice in ask(url, prompt, n=3, n_predict=12, temperature=2, seed=1):
        longer = [*prompt, *choice["tokens"], 1, 2]
        assert_reuses(111, url, longer)


def test_an_image_is_reused_only_for_the_same_image(url):
    def chat(*images, then=(), **more):
        parts = [{"type": "text", "text": "What is in these pictures?"}, *images]
        messages = [{"role": "user", "content": parts}, *then]
        body = {"messages": messages, "max_tokens": 4, "logprobs": True, "top_logprobs": 8}
        more |= {"temperature": 0, "chat_template_kwargs": {"enable_thinking": False}}
        return post(url, "v1/chat/completions", body | LETTERS | more)

    first, second, other = vision.part(1, 6, 4), vision.part(2, 4, 8), vision.part(3, 4, 8)
    opening = chat(first, second)
    then = [opening["choices"][0]["message"], {"role": "user", "content": [vision.part(4, 6, 4)]}]
    ask(url, random_tokens(50, 72))
    asked = [((first, second), then), ((first, other), ()), ((first, second), ())]
    replies = [chat(*images, then=then) for images, then in asked]
    n_prompt = opening["usage"]["prompt_tokens"]
    assert n_cached(replies[0]) > n_prompt - 20 < n_cached(replies[2])
    assert n_cached(replies[1]) < n_prompt - 32
    for (images, then), reply in zip(asked, replies, strict=True):
        assert_same(reply, chat(*images, then=then, cache_prompt=False))
    with pytest.raises(AssertionError):
        assert_same(replies[1], chat(first, second, cache_prompt=False))


def test_a_saved_slot_has_its_checkpoints(url):
    prompt, slot = random_tokens(100, 73), {"filename": "slot.bin"}
    ask(url, prompt, id_slot=0)
    post(url, "slots/0?action=save", slot)
    post(url, "slots/1?action=restore", slot)  # whose cells and checkpoints serve only each other
    ask(url, random_tokens(50, 74), id_slot=1)
    assert_reuses(92, url, [*prompt[:-3], 1, 2])


CALL = (
    "<tool_call>\n<function=look>\n<parameter=at>\nthe sky\n</parameter>\n</function>\n</tool_call>"
)
SCHEMA = {"type": "object", "properties": {"at": {"type": "string"}}}


@pytest.fixture(scope="module")
def reciting(serve, tmp_path_factory):
    """Its reply's tokens are not those that any prompt is split into."""
    model = Reciter([f"I should look.\n</think>\n\nOne moment.\n\n{CALL}"])
    path = model.write(tmp_path_factory.mktemp("reciter") / "reciter.gguf", recurrent=True)
    with serve(path, "-c", 4096, "-fa", "on") as address:
        yield address


def _tool_turn(url, protocol, history):
    """Adds the reply and the tool's result. Gives the tokens of the prompt: all, reused, and of the reply."""
    tool = {"name": "look", "parameters": SCHEMA}
    body = {
        "chat": {"messages": history, "tools": [{"type": "function", "function": tool}]},
        "responses": {"input": history, "tools": [{"type": "function", **tool}]},
        "anthropic": {"messages": history, "tools": [{"name": "look", "input_schema": SCHEMA}]},
    }[protocol] | {"temperature": 0, "max_tokens": 50}
    usage = (reply := post(url, ROUTES[protocol], body))["usage"]
    if protocol == "chat":
        (call,) = (message := reply["choices"][0]["message"])["tool_calls"]
        history += [message, {"role": "tool", "tool_call_id": call["id"], "content": "Blue."}]
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        return usage["prompt_tokens"], cached, usage["completion_tokens"]
    if protocol == "responses":
        result = {"type": "function_call_output", "call_id": reply["output"][-1]["call_id"]}
        history += [*reply["output"], result | {"output": "Blue."}]
        cached = usage["input_tokens_details"]["cached_tokens"]
        return usage["input_tokens"], cached, usage["output_tokens"]
    result = {"type": "tool_result", "tool_use_id": reply["content"][-1]["id"], "content": "Blue."}
    history += [{"role": "assistant", "content": reply["content"]}]
    history += [{"role": "user", "content": [result]}]
    cached = usage["cache_read_input_tokens"]
    return usage["input_tokens"] + cached, cached, usage["output_tokens"]


@pytest.mark.parametrize("protocol", CHATS)
def test_a_reply_that_comes_back_is_reused_and_counted_in_the_models_tokens(protocol, reciting):
    history = [{"role": "user", "content": f"Look, by way of {protocol}."}]
    n_prompt, _, n_reply = _tool_turn(reciting, protocol, history)
    for _ in range(2):
        ask(reciting, "A request for a title comes in between.")
        n_read = n_prompt + n_reply - 1
        n_prompt, n_reused, n_reply = _tool_turn(reciting, protocol, history)
        assert n_reused == n_read and n_prompt < n_read + 70


def test_a_call_that_comes_back_changed_is_read_as_it_is(reciting):
    _tool_turn(reciting, "chat", history := [{"role": "user", "content": "Look again."}])
    history[1]["tool_calls"][0]["function"]["arguments"] = json.dumps({"at": "the sea"})
    tools = [{"type": "function", "function": {"name": "look", "parameters": SCHEMA}}]
    body = {"messages": history, "tools": tools, "max_tokens": 1, "verbose": True}
    prompt = post(reciting, ROUTES["chat"], body)["__verbose"]["prompt"]
    assert prompt == post(reciting, "apply-template", body)["prompt"] and "the sea" in prompt


@pytest.mark.extended
def test_each_adapter_has_prompts_of_its_own(serve, tiny, tmp_path, monkeypatch):
    matrices, invocation = {"blk.0.attn_v.weight": (64, 64)}, [301, 302]
    lora = fixtures.write_lora(tmp_path / "lora.gguf", "qwen3moe", matrices)
    add_type = gguf.GGUFWriter.add_type

    def add_type_and_invocation(writer, kind):
        add_type(writer, kind)
        array, number = gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT32
        writer.add_key_value("adapter.alora.invocation_tokens", invocation, array, number)

    monkeypatch.setattr(gguf.GGUFWriter, "add_type", add_type_and_invocation)
    alora = fixtures.write_lora(tmp_path / "alora.gguf", "qwen3moe", matrices)
    flags = ["--lora-scaled", f"{lora}:0,{alora}:0", "--lora-init-without-apply"]
    prompt = [*random_tokens(100), *invocation, *random_tokens(30, 1)]
    adapters = [{"lora": [{"id": id, "scale": scale}]} for id, scale in [(1, 1), (0, 0), (0, 1)]]
    with serve(tiny("qwen3moe"), "-c", 1024, *EXACT, *flags) as url:
        replies = [ask(url, prompt, **each) for each in adapters * 2]
        assert list(map(n_cached, replies)) == [0, 99, 0, 99, 131, 131]
        for reply, each in zip(replies, adapters * 2, strict=True):
            assert_fresh(url, reply, prompt, **each)
        others = [[number, *prompt] for number in range(3)]
        ask(url, others, **adapters[0], n_predict=20)  # they share no batch before the invocation
        for other in others:
            assert_reuses(100, url, other)


@pytest.mark.extended
def test_shifted_cells_are_never_reused_and_move_for_no_other_slot(serve, tiny):
    flags = ["-c", 512, "--kv-unified-per-slot", 256, "--context-shift", "--no-cache-idle-slots"]
    with serve(tiny("qwen3moe"), *flags, *EXACT) as url:
        prompt = random_tokens(200)
        ask(url, prompt, id_slot=0)
        shifted = ask(url, prompt, id_slot=1, n_predict=70, n_keep=20, n_discard=100)
        assert shifted["truncated"] and n_cached(shifted) == 199
        as_shifted = prompt[:20] + prompt[120:] + shifted["tokens"][:10]
        replies = [ask(url, prompt, id_slot=0), ask(url, as_shifted, id_slot=1)]
        assert list(map(n_cached, replies)) == [199, 20]

        ask(url, prompt, id_slot=2)
        shortened = prompt[:50] + prompt[90:]
        assert n_cached(ask(url, shortened, id_slot=2, n_cache_reuse=16)) == 159
        replies += [ask(url, prompt, id_slot=0), ask(url, shortened, id_slot=2)]
        for reply, text in zip(replies, [prompt, as_shifted, prompt, shortened], strict=True):
            assert_fresh(url, reply, text)


@pytest.mark.extended
def test_it_stays_within_its_budget(serve, tiny):
    with serve(tiny("mtp"), "-c", 1024, "--cache-ram", BUDGET_MIB) as url:
        sizes, chats = [], [[number] for number in range(10)]
        for turn in range(100):
            chat = chats[turn % 10]
            chat += [*random_tokens(40, turn), 258]
            chat += ask(url, chat, n_predict=2)["tokens"]
            sizes.append(metrics(url)["prompt_cache_bytes"] / 2**20)
    assert 0.8 * BUDGET_MIB < max(sizes) <= BUDGET_MIB


def test_the_flags_of_llama_cpps_own_cache_say_that_they_have_no_effect():
    flags = {
        "--ctx-checkpoints": "8",
        "--checkpoint-min-step": "1",
        "--slot-prompt-similarity": "1",
    }
    words = [word for flag in flags.items() for word in flag]
    command = [LIBRARY_FOLDER / "llama-server", "-m", "absent.gguf", "--cache-ram", "-1", *words]
    log = subprocess.run(command, capture_output=True, text=True).stderr
    assert all(f"{flag} has no effect" in log for flag in flags)


def test_invalid_tokens_are_refused(url):
    for token in (-1, -5, 10**6):
        assert exchange(url, "completion", {"prompt": [1] * 20 + [token], **PROBED})[0] == 400
