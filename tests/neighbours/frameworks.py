"""Has one framework do a small task through `install()`: NAME MODEL."""

import sys

import llamahybrid

llamahybrid.install()
name, path = sys.argv[1:]
QUESTION = "What is the capital of France? Answer in one word."


def load():
    import llama_cpp

    return llama_cpp.Llama(path, n_ctx=1024, verbose=False)


def langchain():
    from langchain_community.chat_models import ChatLlamaCpp

    return (
        ChatLlamaCpp(model_path=path, temperature=0, max_tokens=16, rope_freq_base=0, verbose=False)
        .invoke(QUESTION)
        .content
    )


def llama_index():
    from llama_index.llms.llama_cpp import LlamaCPP

    llm = LlamaCPP(
        model_path=path, temperature=0, max_new_tokens=8, context_window=512, verbose=False
    )
    assert llm.metadata.context_window == 512
    return llm.complete("The capital of France is").text


def haystack():
    from haystack.dataclasses import ChatMessage
    from haystack_integrations.components.generators.llama_cpp import LlamaCppChatGenerator

    generator = LlamaCppChatGenerator(
        path, n_ctx=512, generation_kwargs={"max_tokens": 16, "temperature": 0}
    )
    generator.warm_up()
    return generator.run([ChatMessage.from_user(QUESTION)])["replies"][0].text


def outlines():
    from typing import Literal

    import outlines

    return outlines.from_llamacpp(load())(QUESTION, Literal["Rome", "Paris"], temperature=0)


def guidance():
    import guidance

    model = guidance.models.LlamaCpp(load(), echo=False)
    return (model + "The capital of France is " + guidance.select(["Rome", "Paris"], name="city"))[
        "city"
    ]


def instructor():
    import instructor
    import pydantic

    class Capital(pydantic.BaseModel):
        city: str

    create = instructor.patch(
        create=load().create_chat_completion_openai_v1, mode=instructor.Mode.JSON_SCHEMA
    )
    return create(
        messages=[{"role": "user", "content": QUESTION}],
        response_model=Capital,
        temperature=0,
        max_tokens=40,
    ).city


answer = globals()[name]()
assert "Paris" in answer, answer
assert sys.modules["llama_cpp"].Llama is llamahybrid.Llama
