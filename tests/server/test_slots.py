"""Several requests in one context, adapters, and saved slots."""

import stat
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import fixtures
from support.probe import random_tokens
from support.processes import complete, exchange, metrics, send
from support.protocols import events_in

from devtools.synthetic import write_model

EXACT = "-c 512 -fa off -ctk f32 -ctv f32 -ctkd f32 -ctvd f32"
ENDLESS = {"temperature": 0, "logit_bias": [[256, False], [258, False]], "return_tokens": True}
PROMPT = {"prompt": "A PIN: 4711", "n_predict": 8, **ENDLESS}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("slots")


@pytest.fixture(scope="module")
def flags(folder):
    lora = fixtures.write_lora(folder / "lora.gguf", "qwen3moe", {"blk.0.attn_q.weight": (128, 64)})
    return [*EXACT.split(), "--slot-save-path", folder, "--lora", lora, "--lora-init-without-apply"]


@pytest.fixture(scope="module")
def url(serve, tiny, flags):
    with serve(tiny("qwen3moe"), *flags) as address:
        yield address


def prompts(length):
    return [random_tokens(length, seed=seed) for seed in range(3)]


def check_queueing(url, n_prompt, n_predict):
    def tokens(prompt):
        return complete(url, prompt=prompt, n_predict=n_predict, cache_prompt=False, **ENDLESS)

    alone = [tokens(prompt)["tokens"] for prompt in prompts(n_prompt)]
    assert [reply["tokens"] for reply in tokens(prompts(n_prompt))] == alone  # queued at one go
    assert len(alone[0]) == n_predict


@pytest.mark.parametrize(("n_prompt", "n_predict"), [(300, 20), (100, 150)])
def test_requests_that_do_not_fit_together_take_turns(n_prompt, n_predict, url):
    check_queueing(url, n_prompt, n_predict)


@pytest.mark.extended
@pytest.mark.parametrize("model", ["mtp", "gpt-oss"])
def test_so_they_do_with_a_drafter_a_recurrent_state_or_a_window(model, serve, tiny):
    with serve(tiny(model), *EXACT.split(), "-np", 4, "-kvu") as url:
        check_queueing(url, 300, 20)
        check_queueing(url, 100, 300)
        assert model != "mtp" or metrics(url)["spec_decode_num_draft_tokens_total"]


def test_each_protocol_queues(url):
    def ask(route):
        messages = [{"role": "user", "content": (route * 40)[:250]}]
        body = {"messages": messages, "input": messages, "max_tokens": 100, "extra_params": ENDLESS}
        return exchange(url, f"v1/{route}", body | ENDLESS)[0]

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(ask, ["chat/completions", "responses", "messages"])) == [200] * 3


def test_choices_that_outgrow_the_context_take_turns(url):
    options = {"prompt": prompts(200)[0], "n_predict": 150, **ENDLESS}
    alone = complete(url, **options)["tokens"]
    assert [reply["tokens"] for reply in complete(url, n=3, **options)] == [alone] * 3


def test_a_request_that_is_dropped_while_it_waits_leaves_nothing_behind(url):
    texts = prompts(200)[:2]
    expected = complete(url, prompt=texts[1], n_predict=8, **ENDLESS)["tokens"]
    with send(url, "completion", {"prompt": texts, "stream": True, **ENDLESS}) as reply:
        assert any(each["tokens_predicted"] > 70 for each in events_in(reply))
    for slot in range(4):
        assert (
            complete(url, prompt=texts[1], n_predict=8, id_slot=slot, **ENDLESS)["tokens"]
            == expected
        )


def test_an_adapter_that_is_not_to_be_applied_is_not(url):
    def logprob(**more):
        return complete(url, **PROMPT, n_probs=1, **more)["completion_probabilities"][0]["logprob"]

    assert exchange(url, "lora-adapters")[1][0]["scale"] == 0
    assert logprob() == pytest.approx(logprob(lora=[{"id": 0, "scale": 0}]), abs=1e-5)
    assert logprob() != pytest.approx(logprob(lora=[{"id": 0, "scale": 1}]), abs=1e-5)


def slot(url, action, name):
    return exchange(url, f"slots/0?action={action}", {"filename": name})


def test_a_saved_slot_is_private_and_comes_back(url, folder):
    (folder / "old.bin").touch(0o644)
    expected = complete(url, **PROMPT, id_slot=0)["tokens"]
    for name in ("new.bin", "old.bin", "new.bin"):
        assert slot(url, "save", name)[0] == 200
        assert sys.platform == "win32" or stat.S_IMODE((folder / name).stat().st_mode) == 0o600
    assert slot(url, "erase", "")[0] == slot(url, "restore", "new.bin")[0] == 200
    reply = complete(url, **PROMPT, id_slot=0)
    assert reply["tokens"] == expected and reply["timings"]["cache_n"] == 10


def test_a_slot_that_records_no_origin_still_loads(url, folder):
    complete(url, **PROMPT, id_slot=0)
    _, saved = slot(url, "save", "plain.bin")
    (folder / "plain.bin").write_bytes((folder / "plain.bin").read_bytes()[: saved["n_written"]])
    assert slot(url, "restore", "plain.bin")[1]["n_restored"] == saved["n_saved"]


def test_a_slot_is_not_saved_over_another_kind_of_file(url, folder):
    before = (folder / "lora.gguf").read_bytes()
    status, reply = slot(url, "save", "lora.gguf")
    assert status == 400 and "not a saved slot" in reply["error"]["message"]
    assert (folder / "lora.gguf").read_bytes() == before and not list(folder.glob("*.part"))


def test_a_slot_that_was_read_with_an_adapter_serves_only_that_adapter(url):
    adapted = {"lora": [{"id": 0, "scale": 0.5}], "id_slot": 0}
    for more, n_reused in [(adapted, 10), ({"id_slot": 0}, 0)]:
        prompt = PROMPT | {"prompt": f"{n_reused:02} adapted."}
        complete(url, **prompt, **adapted)
        slot(url, "save", "adapted.bin")
        slot(url, "erase", "")
        complete(url, **PROMPT, id_slot=0)
        slot(url, "restore", "adapted.bin")
        assert complete(url, **prompt, **more)["timings"]["cache_n"] == n_reused


@pytest.mark.extended
@pytest.mark.parametrize("other", ["weights", "RoPE"])
def test_a_slot_from_another_model_is_refused(other, url, serve, flags, tmp_path):
    complete(url, **PROMPT, id_slot=0)
    slot(url, "save", "mine.bin")
    write_model(tmp_path / "copy.gguf", fixtures.SHAPES["qwen3moe"], seed=int(other == "weights"))
    rope = ["--rope-freq-base", 500] * (other == "RoPE")
    with serve(tmp_path / "copy.gguf", *flags, *rope) as second:
        status, reply = slot(second, "restore", "mine.bin")
    assert status == 400 and f"other {other}" in reply["error"]["message"]


@pytest.mark.extended
@pytest.mark.skipif(sys.platform == "win32", reason="it has no modes")
def test_logs_of_prompts_are_private(serve, tiny, tmp_path):
    logs = ["--log-file", tmp_path / "log.txt", "--log-prompts-dir", tmp_path]
    with serve(tiny("qwen3moe"), *logs) as url:
        complete(url, **PROMPT)
    assert [stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()] == [0o600] * 2
