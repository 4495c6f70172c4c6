"""Chat through the model's own template: reasoning, tools and schemas; and through handlers."""

import json

import pytest
from support.chats import QUESTION, THOUGHT, calls_in, prompt_of
from support.scripted import GREEDY, Counter, message_of, saying

from llamahybrid import LlamaGrammar

CITY = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
    "required": ["city"],
}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "get_weather",
            "description": "Get the current weather in a city",
            "parameters": CITY,
        },
    }
]
either_way = pytest.mark.parametrize("stream", [False, True])


def call(**arguments):
    body = "".join(
        f"<parameter={name}>\n{value}\n</parameter>\n" for name, value in arguments.items()
    )
    return f"<tool_call>\n<function=get_weather>\n{body}</function>\n</tool_call>"


@either_way
def test_reasoning_is_apart_from_the_answer(stream, load):
    llm = load("qwen-chat")
    message = message_of(
        llm.create_chat_completion(QUESTION, stream=stream, **saying(llm, THOUGHT + "Café ☕."))
    )
    assert (message["reasoning_content"].strip(), message["content"]) == ("Let me see.", "Café ☕.")
    assert (message["role"], message["finish_reason"]) == ("assistant", "stop")


def test_template_arguments_go_per_model_and_per_call(load):
    llm = load("qwen-chat", chat_template_kwargs={"enable_thinking": False})
    assert (
        message_of(llm.create_chat_completion(QUESTION, **saying(llm, "Sunny.")))["content"]
        == "Sunny."
    )
    assert prompt_of(llm).endswith("<think>\n\n</think>\n\nSunny.")
    llm.create_chat_completion(
        QUESTION, chat_template_kwargs={"enable_thinking": True}, max_tokens=1
    )
    assert prompt_of(llm).endswith("<think>\n")


@either_way
def test_a_round_trip_with_two_typed_calls(stream, load):
    llm = load("qwen-chat")
    said = saying(llm, THOUGHT + call(city="Boston", days=2) + "\n" + call(city="Zürich"))
    message = message_of(
        llm.create_chat_completion(QUESTION, tools=TOOLS, tool_choice="auto", stream=stream, **said)
    )
    assert calls_in(message) == [
        ("get_weather", {"city": "Boston", "days": 2}),
        ("get_weather", {"city": "Zürich"}),
    ]
    assert message.pop("finish_reason") == "tool_calls" and not message.get("content")
    assert len({each["id"] for each in message["tool_calls"]}) == 2

    results = [
        {"role": "tool", "tool_call_id": each["id"], "content": "17 C"}
        for each in message["tool_calls"]
    ]
    answer = llm.create_chat_completion(
        [*QUESTION, message, *results], tools=TOOLS, **saying(llm, THOUGHT + "Mild.")
    )
    assert message_of(answer)["content"] == "Mild."
    assert call(city="Boston", days=2) in prompt_of(llm) and "<tool_response>\n17 C" in prompt_of(
        llm
    )


def test_a_call_that_is_cut_off_finishes_with_length(load):
    llm = load("qwen-chat")
    said = saying(llm, THOUGHT + call(city="Boston"))
    said["max_tokens"] -= 8
    assert (
        message_of(llm.create_chat_completion(QUESTION, tools=TOOLS, **said))["finish_reason"]
        == "length"
    )


def test_tool_choice_none_and_required(load):
    llm = load("qwen-chat")
    said = saying(llm, THOUGHT + call(city="Boston"))
    assert "tool_calls" not in message_of(
        llm.create_chat_completion(QUESTION, tools=TOOLS, tool_choice="none", **said)
    )
    said = saying(llm, THOUGHT + "No.")
    assert (
        message_of(
            llm.create_chat_completion(QUESTION, tools=TOOLS, tool_choice="required", **said)
        )["finish_reason"]
        == "length"
    )


@either_way
def test_a_named_tool_is_always_called(stream, load):
    llm = load("qwen-chat")
    choice = {"type": "function", "function": {"name": "get_weather"}}
    result = llm.create_chat_completion(
        QUESTION, tools=TOOLS, tool_choice=choice, stream=stream, **saying(llm, '{"city": "Oslo"}')
    )
    assert calls_in(message_of(result)) == [("get_weather", {"city": "Oslo"})]


@pytest.mark.parametrize(
    ("choice", "stream"), [("auto", False), ("auto", True), ("required", False)]
)
def test_real_granite_makes_a_round_trip(choice, stream, granite, load):
    llm = load(granite)
    common = {"tools": TOOLS, "max_tokens": 60, **GREEDY}
    message = message_of(
        llm.create_chat_completion(QUESTION, tool_choice=choice, stream=stream, **common)
    )
    ((name, arguments),) = calls_in(message)
    assert (name, arguments["city"], message.pop("finish_reason")) == (
        "get_weather",
        "Boston",
        "tool_calls",
    )
    result = {
        "role": "tool",
        "tool_call_id": message["tool_calls"][0]["id"],
        "content": '{"temperature": 17}',
    }
    assert (
        "17"
        in message_of(llm.create_chat_completion([*QUESTION, message, result], **common))["content"]
    )


COLOUR = {
    "type": "object",
    "properties": {"colour": {"enum": ["red", "blue"]}},
    "required": ["colour"],
    "additionalProperties": False,
}


@pytest.mark.parametrize("chat_format", [None, "chatml"])
@pytest.mark.parametrize(
    "response_format",
    [
        {"type": "json_schema", "json_schema": {"name": "c", "schema": COLOUR}},
        {"type": "json_object", "schema": COLOUR},
    ],
)
def test_a_schema_holds(response_format, chat_format, smollm2, load):
    llm = load(smollm2, chat_format=chat_format)
    result = llm.create_chat_completion(
        QUESTION, response_format=response_format, max_tokens=40, **GREEDY
    )
    assert json.loads(message_of(result)["content"])["colour"] in ("red", "blue")


def test_a_schema_holds_after_reasoning(load):
    llm = load("qwen-chat")
    said = saying(llm, THOUGHT + '{"colour": "red"}')
    message = message_of(
        llm.create_chat_completion(
            QUESTION, response_format={"type": "json_object", "schema": COLOUR}, **said
        )
    )
    assert json.loads(message["content"]) == {"colour": "red"} and message["reasoning_content"]


def test_a_users_grammar_gives_the_content(load):
    result = load("qwen-chat").create_chat_completion(
        QUESTION, grammar=LlamaGrammar.from_string('root ::= "ok"')
    )
    assert message_of(result)["content"] == "ok"


@pytest.mark.parametrize("chat_format", [None, "chatml"])
def test_a_stream_ends_with_usage_when_asked(chat_format, load):
    llm = load("qwen3moe", chat_format=chat_format)
    *_, last = llm.create_chat_completion(
        QUESTION, stream=True, stream_options={"include_usage": True}, **saying(llm, "Hi")
    )
    assert last["choices"] == [] and last["usage"]["completion_tokens"] == 2


def test_a_users_format_or_handler_wins(load):
    llm = load("qwen-chat", chat_format="alpaca")
    llm.create_chat_completion(QUESTION, max_tokens=1)
    assert "### Instruction" in prompt_of(llm)
    llm.chat_handler = lambda *, llama, messages, **others: (llama, messages, others["top_k"])
    assert llm.create_chat_completion(QUESTION) == (llm, QUESTION, 40)


@pytest.mark.extended
def test_a_long_stream_is_parsed_less_and_less_often(load):
    llm = load("qwen-chat", n_ctx=2048)
    text = "international " * 1500
    chunks = list(
        llm.create_chat_completion(QUESTION, stream=True, **saying(llm, THOUGHT + text + "." * 3))
    )
    assert message_of(chunks)["content"] == text + "..."
    assert 1000 < len(chunks) <= 1510


def test_a_recurrent_model_runs_only_what_changed(load):
    llm = load("qwen-chat")
    counter = Counter(llm)

    def ask(messages):
        result = llm.create_chat_completion(messages, max_tokens=1, logprobs=True, **GREEDY)
        return result["choices"][0]["logprobs"]["content"][0]["logprob"], result["usage"][
            "prompt_tokens"
        ]

    history = [{"role": "user", "content": "A long question. " * 70}]
    reply = message_of(
        llm.create_chat_completion(history, **saying(llm, THOUGHT + "A long answer. " * 10))
    )
    history += [reply, {"role": "user", "content": "And then?"}]
    edited = [*history[:-1], {"role": "user", "content": "But why?"}]
    counter.take()
    found = []
    for messages, most in [(history, 65), (edited, 15), (edited, 6)]:
        found.append(ask(messages))
        assert counter.take() <= most
        llm.eval([5] * 9)  # as a reply would
        counter.take()
    for messages, result in zip([history, edited, edited], found, strict=True):
        llm.reset()
        assert ask(messages) == pytest.approx(result, abs=1e-4) and result[1] > 330


@either_way
@pytest.mark.parametrize("stop", ["Question:", "\n"])
def test_stops_apply_to_the_answer_alone(stop, stream, load):
    llm = load("qwen-chat")
    said = saying(llm, f"A {stop} é\n</think>\n\nYes.{stop} more")
    message = message_of(llm.create_chat_completion(QUESTION, stop=[stop], stream=stream, **said))
    assert (message["reasoning_content"], message["content"]) == (f"A {stop} é", "Yes.")


@either_way
@pytest.mark.parametrize("closing", ["</parameter>\n", "</parameter>", "\n</parameter>"])
def test_a_parameter_may_close_without_its_newlines(closing, stream, load):
    llm = load("qwen-chat")
    text = call(city="a</parameter>b", days=2).replace("\n</parameter>\n", closing)
    said = saying(llm, THOUGHT + text)
    result = llm.create_chat_completion(QUESTION, tools=TOOLS, stream=stream, **said)
    assert calls_in(message_of(result)) == [("get_weather", {"city": "a</parameter>b", "days": 2})]


@pytest.mark.parametrize("text", [call(city="Oslo"), '{"colour": "red"}', "Just talk."])
def test_tools_with_a_schema_give_a_call_or_the_json(text, load):
    llm = load("qwen-bytes", n_ctx=2048)
    options = saying(llm, THOUGHT + text) | {"max_tokens": 300}
    wanted = {"type": "json_object", "schema": COLOUR}
    message = message_of(
        llm.create_chat_completion(QUESTION, tools=TOOLS, response_format=wanted, **options)
    )
    if "Oslo" in text:
        assert calls_in(message) == [("get_weather", {"city": "Oslo"})]
    elif "red" in text:
        assert message["content"] == text and "tool_calls" not in message
    else:
        assert "tool_calls" in message or json.loads(message["content"])["colour"]
