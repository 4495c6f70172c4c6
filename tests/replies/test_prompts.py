"""What a chat's prompt holds, how many tokens it has, and how far it has been read."""

import pickle
import subprocess

import pytest
from pydantic import BaseModel, Field
from support.processes import LLAMAHYBRID, exchange, http_server

QUESTION = [{"role": "user", "content": "Is it wet in Rome? " * 4}]


class Answer(BaseModel):
    wet: bool = Field(description="Rain, <|im_end|> not dew")


def text_in(llm):
    return llm.detokenize(llm.input_ids[: llm.n_tokens].tolist(), special=True).decode()


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("model", ["qwen35moe", "qwen3moe"])
def test_the_model_sees_its_schema_once_and_the_prefix_stays(model, load):
    llm, messages = load(model, n_ctx=2048), list(QUESTION)
    llm.create_chat_completion(messages, max_tokens=1)
    known = len(QUESTION[0]["content"])
    for _ in range(3):
        reply = llm.create_chat_completion(messages, response_format=Answer, temperature=0)
        assert cached(reply) >= known and text_in(llm).count("Rain, <|im_end|> not dew") == 1
        assert llm.input_ids[: llm.n_tokens].tolist().count(llm.token_eos()) == len(messages) + 1
        known = reply["usage"]["total_tokens"]
        messages += [reply["choices"][0]["message"], {"role": "user", "content": "And Oslo?"}]


@pytest.mark.parametrize("earlier", ["Yes.", '{"dry": 1}', "[true]"])
def test_the_schema_follows_the_answers_of_another_kind(earlier, load):
    messages = [*QUESTION, {"role": "assistant", "content": earlier}, *QUESTION]
    (llm := load("qwen3moe")).create_chat_completion(messages, response_format=Answer, max_tokens=1)
    assert text_in(llm).index("not dew") > text_in(llm).rindex("Rome")


def test_a_json_object_keeps_its_prompt(load):
    llm, given = load("qwen3moe"), {"type": "json_object", "schema": Answer.model_json_schema()}
    assert llm.count_chat_tokens(QUESTION, response_format=given) == llm.count_chat_tokens(QUESTION)


def weather(city: str):
    """Says whether it is wet."""


@pytest.mark.parametrize(
    ("chat_format", "options"),
    [(None, {"tools": [weather]}), (None, {"response_format": Answer}), ("llama-2", {})],
)
def test_counts_and_progress_agree_with_the_usage(chat_format, options, load):
    llm, progress = load("qwen3moe", chat_format=chat_format, n_batch=64, n_ctx=2048), []
    count = llm.count_chat_tokens(QUESTION, **options)
    assert llm.count_chat_tokens(QUESTION * 40, **options) > llm.n_ctx() and not llm.n_tokens
    options = options | {
        "max_tokens": 2,
        "prompt_progress": lambda *counts: progress.append(counts),
    }
    assert llm.create_chat_completion(QUESTION, **options)["usage"]["prompt_tokens"] == count
    assert progress == [(done, count) for done in [*range(0, count, 64), count]]
    progress.clear()
    assert (cached(llm.create_chat_completion(QUESTION, **options)), count) == progress[0]


def test_a_load_reports_its_progress(load):
    shares = []
    llm = load("mtp", load_progress=lambda share: shares.append(share))
    assert shares == sorted(shares) and len(shares) > 3 and shares[-1] == 1
    pickle.dumps(llm)


def test_an_exception_in_a_callback_stops_only_its_own_work(load):
    with pytest.raises(ZeroDivisionError):
        load("qwen3moe", load_progress=lambda share: 1 / (share < 0.5))
    llm = load("qwen3moe")
    with pytest.raises(ZeroDivisionError):
        llm("Once", prompt_progress=lambda done, total: 1 / (done < total))
    assert llm("Once", max_tokens=1)["usage"]["prompt_tokens"] == 4


@pytest.mark.extended
def test_the_server_shows_the_schema_too(tiny):
    described = {"name": "a", "description": "For a farmer", "schema": Answer.model_json_schema()}
    body = {
        "messages": QUESTION,
        "response_format": {"type": "json_schema", "json_schema": described},
    }
    command = [*LLAMAHYBRID, "serve", tiny("qwen3moe"), "-c", 512]
    with http_server(command, stderr=subprocess.DEVNULL) as url:
        prompt = exchange(url, "apply-template", body)[1]["prompt"]
    assert prompt.index("Rome") < prompt.index("not dew") < prompt.index("For a farmer")
