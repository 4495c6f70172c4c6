"""Makes a model with random weights say what a test needs, and counts what it runs."""

import numpy as np

from llamahybrid import LogitsProcessorList

GREEDY = {"temperature": 0}
NO_ENDING = {"logit_bias": {256: -np.inf, 258: -np.inf}}  # the byte vocabulary's two end tokens


def saying(llm, text):
    """Arguments that favour this text, then the end. A grammar can still forbid it."""
    tokens = (
        text if isinstance(text, list) else llm.tokenize(text.encode(), add_bos=False, special=True)
    )
    rest = iter(tokens)

    def favour(_, scores):
        scores[next(rest, llm.token_eos())] = 1000
        return scores

    return {
        "logits_processor": LogitsProcessorList([favour]),
        "max_tokens": len(tokens) + 1,
        **GREEDY,
    }


class Counter:
    """`take()` is the number of tokens decoded since it was last called."""

    def __init__(self, llm):
        self.batches, self.sequences, runner = [], [], llm._engine.runner
        decode = runner.decode

        def counting(entries, *more):
            decode(entries, *more)
            self.batches.append(len(entries))
            self.sequences.append({entry[1] for entry in entries})

        runner.decode = counting

    def take(self):
        count, self.batches, self.sequences = sum(self.batches), [], []
        return count


def text_of(result):
    if isinstance(result, dict):
        return result["choices"][0]["text"]
    return "".join(chunk["choices"][0]["text"] for chunk in result if chunk["choices"])


def message_of(result):
    """Of a whole reply, or put together from a stream as OpenAI's clients do."""
    if isinstance(result, dict):
        return result["choices"][0]["message"] | {
            "finish_reason": result["choices"][0]["finish_reason"]
        }
    message = {}
    for choice in (chunk["choices"][0] for chunk in result if chunk["choices"]):
        message["finish_reason"] = choice["finish_reason"]
        for key in ("role", "content", "reasoning_content"):
            if key in choice["delta"]:
                message[key] = message.get(key, "") + choice["delta"][key]
        for part in choice["delta"].get("tool_calls", []):
            calls = message.setdefault("tool_calls", [])
            if part["index"] == len(calls):
                calls.append(
                    {
                        "id": part["id"],
                        "type": part["type"],
                        "function": {"name": "", "arguments": ""},
                    }
                )
            for key, value in part["function"].items():
                calls[part["index"]]["function"][key] += value
    return message
