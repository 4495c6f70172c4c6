"""One request in each protocol, and checks of a reply against the official clients' types."""

import collections
import functools
import json
import re
import warnings

import anthropic
import openai
import pydantic
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent

from support import chain_model
from support.chats import object_of
from support.processes import send

ROUTES = {
    "chat": "v1/chat/completions",
    "responses": "v1/responses",
    "anthropic": "v1/messages",
    "completions": "v1/completions",
}
CHATS = list(ROUTES)[:3]
TOOLS = {"weather": object_of(city={"type": "string"}), "clock": object_of()}
WHOLE_TYPES = {
    "chat": ChatCompletion,
    "responses": Response,
    "anthropic": anthropic.types.Message,
    "completions": openai.types.Completion,
}
Said = collections.namedtuple("Said", "reasoning text calls")


def request(protocol, script, *, text="Hi", limit=50, tools=(), **native):
    """The client's own arguments, and llama.cpp's under `extra_body`."""
    thinks = "</think>" in chain_model.SCRIPTS[script]
    native |= {"logit_bias": chain_model.bias_for(script), "temperature": 0}
    native |= {"chat_template_kwargs": {"enable_thinking": thinks}}
    messages = [{"role": "user", "content": text}]
    functions = [{"name": name, "parameters": TOOLS[name]} for name in tools]
    if protocol == "chat":
        fields = {"messages": messages, "max_tokens": limit}
        offered = [{"type": "function", "function": each | {"strict": True}} for each in functions]
    elif protocol == "responses":
        fields = {"input": text, "max_output_tokens": limit}
        offered = [{"type": "function", **each} for each in functions]
    elif protocol == "anthropic":
        fields, native = {"messages": messages, "max_tokens": limit}, {"extra_params": native}
        offered = [{"name": name, "input_schema": TOOLS[name]} for name in tools]
    else:
        fields, offered = {"prompt": text, "max_tokens": limit}, []
    return {"model": "m", **fields, **({"tools": offered} if offered else {}), "extra_body": native}


def body_of(arguments, **more):
    fields = {key: value for key, value in arguments.items() if key != "extra_body"}
    return fields | arguments["extra_body"] | more


def events_in(reply):
    """As they come. A comment is None."""
    name = None
    for line in map(bytes.decode, reply):
        if line.startswith("event: "):
            name = line[7:].strip()
        elif line.startswith("data: "):
            event = "[DONE]" if line.strip() == "data: [DONE]" else json.loads(line[6:])
            assert event == "[DONE]" or name == event.get("type")
            yield event
        elif line.startswith(":"):
            yield None


@functools.cache
def adapter(kind):
    return pydantic.TypeAdapter(kind)


def validate(kind, value):
    return adapter(kind).validate_json(json.dumps(value), strict=True)


def _check_choices(protocol, events):
    *chunks, done = events
    assert done == "[DONE]" and len({(each["id"], each["created"]) for each in chunks}) == 1
    steps = collections.defaultdict(str)
    for chunk in chunks:
        for choice in chunk["choices"]:
            role = "R" * ("role" in choice.get("delta", {}))
            steps[choice["index"]] += role or ("F" if choice["finish_reason"] else ".")
        if protocol == "chat":
            validate(ChatCompletionChunk, chunk)
        else:  # the type is a whole reply's, though OpenAI's streams have no reason until the end
            ended = [each | {"finish_reason": "stop"} for each in chunk["choices"]]
            validate(openai.types.Completion, chunk | {"choices": ended})
    order = r"R\.*F" if protocol == "chat" else r"\.*F"
    assert steps and all(re.fullmatch(order, each) for each in steps.values()), steps
    assert all(chunk["choices"] for chunk in chunks[:-1])


def _check_responses(events):
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    text = r"(?P<{0}>{1}).delta ((?P={0}).delta )*(?P={0}).done "
    content = (
        f"content_part.added {text.format('t', 'output_text|reasoning_text')}content_part.done "
    )
    call = text.format("c", "function_call_arguments|custom_tool_call_input")
    item = f"output_item.added ({content}|{call}|)output_item.done "
    order = "".join(event["type"].removeprefix("response.") + " " for event in events)
    assert re.fullmatch(f"created (in_progress )+({item})*(completed|incomplete) ", order), order
    done, added = [], None
    for event in events:
        validate(ResponseStreamEvent, event)
        assert event.get("output_index", len(done)) == len(done)
        if event["type"] == "response.output_item.added":
            added, streamed = event["item"], ""
        elif event["type"] == "response.output_item.done":
            done.append(item := event["item"])
            whole = item["content"][0]["text"] if "content" in item else item.get("input")
            assert item["id"] == added["id"] and streamed in ("", whole or item.get("arguments"))
        elif "item_id" in event:
            assert event["item_id"] == added["id"]
            streamed += event.get("delta", "")
    assert events[-1]["response"]["output"] == done


def _check_anthropic(events):
    events = [events[0], *(event for event in events[1:] if event != {"type": "ping"})]
    order = "".join(event["type"].removeprefix("content_block_") + " " for event in events)
    assert re.fullmatch("message_start (start (delta )+stop )*message_delta message_stop ", order)
    n_closed = 0
    for event in events:
        validate(anthropic.types.RawMessageStreamEvent, event)
        assert event.get("index", n_closed) == n_closed
        n_closed += event["type"] == "content_block_stop"


def check_stream(protocol, events):
    """Each event has the client's type, and stands where the protocol allows it."""
    events = [event for event in events if event is not None]
    if protocol == "responses":
        _check_responses(events)
    elif protocol == "anthropic":
        _check_anthropic(events)
    else:
        _check_choices(protocol, events)
    return events


def checked(url, protocol, arguments, stream):
    """The whole reply, or the stream's events."""
    with send(url, ROUTES[protocol], body_of(arguments, stream=stream)) as reply:
        assert reply.status == 200, reply.read()
        if stream:
            return check_stream(protocol, events_in(reply))
        validate(WHOLE_TYPES[protocol], whole := json.load(reply))
        return whole


@functools.cache
def clients(url):
    options = {"api_key": "none", "max_retries": 0}
    return (
        openai.OpenAI(
            base_url=f"{url}/v1", http_client=openai.DefaultHttpxClient(trust_env=False), **options
        ),
        anthropic.Anthropic(
            base_url=url, http_client=anthropic.DefaultHttpxClient(trust_env=False), **options
        ),
    )


def through_client(url, protocol, arguments, stream):
    """What the official client makes of the reply, and how the reply ended."""
    client, claude = clients(url)
    if protocol == "completions":
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            reply = client.completions.create(**arguments, stream=stream)
        choices = [each.choices[0] for each in (reply if stream else [reply])]
        return Said("", "".join(each.text for each in choices), []), choices[-1].finish_reason
    if protocol == "chat":
        if stream:
            with client.chat.completions.stream(**arguments) as events:
                collections.deque(events)
                (choice,) = events.current_completion_snapshot.choices
        else:
            (choice,) = client.chat.completions.create(**arguments).choices
        message = choice.message
        calls = [(each.function.name, each.function.arguments) for each in message.tool_calls or ()]
        said = getattr(message, "reasoning_content", ""), message.content or ""
        return Said(*said, [(name, json.loads(text)) for name, text in calls]), choice.finish_reason
    if protocol == "responses":
        if stream:
            with client.responses.stream(**arguments) as events:
                response = list(events)[-1].response
        else:
            response = client.responses.create(**arguments)
        thoughts = [each.content[0].text for each in response.output if each.type == "reasoning"]
        calls = [each for each in response.output if each.type == "function_call"]
        calls = [(each.name, json.loads(each.arguments)) for each in calls]
        return Said("".join(thoughts), response.output_text, calls), response.status
    if stream:
        with claude.messages.stream(**arguments) as events:
            message = events.get_final_message()
    else:
        message = claude.messages.create(**arguments)
    said = ("".join(getattr(b, key, "") for b in message.content) for key in ("thinking", "text"))
    calls = [(block.name, block.input) for block in message.content if block.type == "tool_use"]
    return Said(*said, calls), message.stop_reason
