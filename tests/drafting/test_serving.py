"""`serve` drafts as Python does, and changes no text."""

import collections
import concurrent.futures
import contextlib
import dataclasses

import numpy as np
import pytest
from support import drafters
from support.probe import random_tokens
from support.processes import LLAMAHYBRID, complete, http_server, metrics, run_command

from llamahybrid import DraftConfig, LlamaGrammar
from llamahybrid._cli import draft_flags, server_command, server_flags
from llamahybrid._drafting.source import identify
from llamahybrid._formats.gguf_facts import read_facts

EXACT = "-c 2048 -fa off -ctk f32 -ctv f32 -ctkd f32 -ctvd f32 --no-warmup"
FIXED = {"adaptive": False, "n_max": 3, "mtp_min_output_tokens": None}
ENDLESS = {"temperature": 0, "logit_bias": [[256, False], [258, False]]}
LETTERS = {"temperature": 0, "return_tokens": True, "grammar": "root ::= [a-z]{400}"}
DRAFTED, ACCEPTED = (f"spec_decode_num_{each}_tokens_total" for each in ("draft", "accepted"))


@contextlib.contextmanager
def serving(model, draft, *flags, log=None):
    command = [
        *LLAMAHYBRID,
        "serve",
        "-m",
        model,
        *EXACT.split(),
        *draft_flags.spell(draft),
        *flags,
    ]
    with contextlib.ExitStack() as stack:
        stderr = stack.enter_context(log.open("w")) if log else None
        yield stack.enter_context(http_server(command + ["-lv", "5"] * bool(log), stderr=stderr))


def test_every_field_has_a_flag_that_sets_it():
    draft = DraftConfig(
        "a.gguf",
        **FIXED,
        mtp_activation_threshold=5,
        mtp_shared_kv_prompt_threshold=None,
        mtp_cluster_vocab_threshold=7,
        mtp_cluster_size=8,
        mtp_cluster_topk=9,
        cluster_path="b.gguf",
        drafter_lora_path="c.dlra",
    )
    assert {"source", *draft_flags.changed(draft)} == {f.name for f in dataclasses.fields(draft)}
    assert draft_flags.config(server_flags.parse(draft_flags.spell(draft))[0]) == draft


@pytest.mark.parametrize(
    ("kind", "extras"),
    [("mtp", ""), ("mtp", "clusters"), ("eagle3", "lora"), ("assistant", ""), ("model", "")],
)
def test_its_drafts_are_pythons(kind, extras, pair, load, tmp_path):
    (model, source), prompt, settings = pair(kind), random_tokens(50), dict(FIXED)
    if extras == "clusters":
        path = drafters.clusters(tmp_path / "Zoë.gguf", model, favoured=3)
        settings |= {"cluster_path": path, "mtp_cluster_vocab_threshold": 1, "mtp_cluster_topk": 1}
    if extras == "lora":
        shapes = identify(source, read_facts(model)).lora_shapes
        settings["drafter_lora_path"] = drafters.lora(tmp_path / "a.dlra", shapes, 0.1)
    draft = DraftConfig(source, **settings)
    with serving(model, draft, "-np", 1, log=tmp_path / "log") as url:
        complete(url, prompt=prompt, n_predict=24, **ENDLESS)
    pythons = [
        token for each in drafters.drafts_of(load(model, draft=draft), prompt) for token in each
    ]
    assert len(set(pythons[:45])) > 2
    same = np.equal(drafters.logged_drafts(tmp_path / "log")[:45], pythons[:45])
    assert same.all() or (extras == "lora" and same.mean() > 0.9)  # which magnifies rounding


@pytest.mark.parametrize("kind", ["mtp", "ngram", "model", "recurrent model"])
def test_replies_at_once_are_those_of_no_drafter(kind, pair, load, emulate):
    model, source = pair(kind)
    prompts = [list(b"abcabd" * 3) + random_tokens(4, seed) for seed in range(6)]
    with serving(model, DraftConfig(None)) as url:
        expected = [
            complete(url, prompt=each, n_predict=60, **LETTERS)["tokens"] for each in prompts
        ]
    emulate(order="mixed")
    cache = ["--moe-cache-hybrid", "--moe-cache-mib", 0.7, "--moe-cache-profile", "none"]
    with serving(model, DraftConfig(source), "-np", 4, *cache) as url:
        with concurrent.futures.ThreadPoolExecutor(6) as pool:
            found = pool.map(
                lambda each: complete(url, prompt=each, n_predict=60, **LETTERS), prompts
            )
        assert [reply["tokens"] for reply in found] == expected
        counts = metrics(url)
    assert counts[DRAFTED] > 0 and counts["moe_cache_hits_total"] > 0


def test_a_useless_drafter_is_soon_given_up_and_a_short_reply_has_none(tiny):
    with serving(tiny("mtp"), DraftConfig("mtp")) as url:
        complete(url, prompt=[1, 2], n_predict=15, **LETTERS)
        assert metrics(url)[DRAFTED] == 0
        assert complete(url, prompt=[1, 2], n_predict=400, **ENDLESS)["tokens_predicted"] == 400
        counts = metrics(url)
    assert counts[ACCEPTED] < counts[DRAFTED] < 200


def test_the_sampled_distribution_is_the_targets(tiny, load):
    """The first token is forced; the second, of four, always has "a" as its draft."""
    prompt, llm = list(b"xyza xy"), load("qwen3moe")
    llm.eval([*prompt, ord("z")])
    logits = np.array(llm.eval_logits[0][ord("a") : ord("e")]) / 0.8
    expected = 600 * np.exp(logits) / np.exp(logits).sum()
    request = {"prompt": prompt, "n_predict": 3, "grammar": 'root ::= "z" [a-d]{2}'}
    request |= {"samplers": ["temperature"], "temperature": 0.8}
    request["logit_bias"] = [[259, False]]  # "ab"
    with serving(tiny("qwen3moe"), DraftConfig("ngram", **FIXED), "-np", 1) as url:
        seen = collections.Counter(
            complete(url, seed=n, **request)["content"][1] for n in range(600)
        )
        counts = metrics(url)
    assert 0 < counts[ACCEPTED] == seen["a"] < counts[DRAFTED] == 600
    assert sum((np.array([seen[each] for each in "abcd"]) - expected) ** 2 / expected) < 16.3


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--mtp-activation-threshold none", "leave it at auto"),
        ("--spec-type ngram-mod --no-adaptive-draft", "leave --spec-type out"),
        ("--drafter-lora absent.dlra", "absent.dlra"),
        ("--drafter none --drafter-lora a.dlra", "needs a drafter"),
        ("--mtp-cluster-topk 0", "mtp_cluster_topk"),
    ],
)
def test_what_it_cannot_do_is_refused_by_name(flags, message, tiny):
    result = run_command("serve", "-m", tiny("mtp"), *flags.split())
    assert result.returncode and message in result.stderr and "Traceback" not in result.stderr


def test_a_model_placed_by_hand_drafts_only_when_asked(tiny):
    def kind(*flags):
        command, _ = server_command.launch(["-m", str(tiny("mtp")), "--fit", "off", *flags])
        return command[command.index("--spec-type") + 1]

    assert (kind(), kind("--drafter", "auto")) == ("none", "draft-mtp")


@pytest.mark.parametrize("adaptive", [True, False])
def test_text_that_repeats_is_drafted_without_the_drafters_steps(adaptive, pair, load):
    """The block has random weights, so only the n-grams can be right."""
    (model, source), verse = pair("mtp"), "klmnopq"
    draft, grammar = DraftConfig(source, adaptive=adaptive), f'root ::= "{verse * 9}"'
    llm = load(model, draft=draft)
    reply = llm(verse * 4, max_tokens=56, grammar=LlamaGrammar.from_string(grammar))
    with serving(model, draft, "--metrics") as url:
        served = complete(url, prompt=verse * 4, n_predict=56, grammar=grammar)
        counts, stats = metrics(url), llm.draft_stats()
    assert reply["choices"][0]["text"] == served["content"] == verse * 8
    for accepted, drafted in [(stats.accepted, stats.drafted), (counts[ACCEPTED], counts[DRAFTED])]:
        assert accepted == drafted > 0 if adaptive else accepted < drafted / 4
