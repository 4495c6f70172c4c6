"""Each drafting feature, on both sides of its threshold; and the drafter's LoRA."""

import numpy as np
import pytest
from support import SAMPLES, drafters
from support.drafters import drafts_of
from support.probe import random_tokens
from support.scripted import GREEDY, NO_ENDING, text_of

from llamahybrid import DraftConfig
from llamahybrid._drafting.network import Network
from llamahybrid._drafting.source import identify
from llamahybrid._formats import tensor_data
from llamahybrid._formats.gguf_facts import read_facts
from llamahybrid._store.folders import clusters_path

PROMPT = random_tokens(100)


def fixed(source="auto", **settings):
    return DraftConfig(
        source, **{"adaptive": False, "n_max": 2, "mtp_min_output_tokens": None} | settings
    )


@pytest.fixture
def runs(monkeypatch):
    """The tokens and rows of every batch that a drafter runs."""
    seen, run = [], Network.run

    def note(self, sequence, position, tokens, rows, **options):
        seen.append((tokens, None if rows is None else rows.copy()))
        run(self, sequence, position, tokens, rows, **options)

    monkeypatch.setattr(Network, "run", note)
    return seen


def test_activations_reach_a_trained_drafter_from_the_threshold_on(load, runs):
    found = {}
    for threshold in (64, 65):
        runs.clear()
        llm = load("mtp", draft=fixed(mtp_activation_threshold=threshold))
        found[threshold] = drafts_of(llm, PROMPT)
        assert (
            runs[0][1].any() == llm.plan.features["target activations"].active == (threshold == 64)
        )
    assert found[64] != found[65] and "64 is below 65" in str(llm.plan)


@pytest.mark.parametrize("width", [32, 96])
def test_activations_are_cut_or_padded_for_a_drafter_without_a_projection(
    width, load, runs, tmp_path
):
    path = drafters.dense(tmp_path / "small.gguf", width)
    without = drafts_of(load("qwen3moe", draft=fixed(path, mtp_activation_threshold=65)), PROMPT)
    runs.clear()
    assert (
        drafts_of(load("qwen3moe", draft=fixed(path, mtp_activation_threshold=64)), PROMPT)
        != without
    )
    added = runs[0][1] - tensor_data.values(read_facts(path).tensors["token_embd.weight"], PROMPT)
    assert added[1:, :64].all() and not added[:, 64:].any()


@pytest.mark.parametrize("flash_attn", [False, True])
def test_shared_kv_spares_the_prompt_and_is_exact_for_the_first_layers(
    flash_attn, tiny, load, runs, tmp_path
):
    path, found = drafters.first_layers(tiny("qwen3moe"), tmp_path / "first.gguf", 2), {}
    for threshold in (99, 100):
        runs.clear()
        llm = load(
            "qwen3moe",
            flash_attn=flash_attn,
            draft=fixed(path, mtp_shared_kv_prompt_threshold=threshold),
        )
        found[threshold] = drafts_of(llm, PROMPT)
        assert len(runs[0][0]) == (1 if threshold == 99 else 100)
    assert found[99] == found[100]


def test_shared_kv_says_why_it_is_off(tiny, load, tmp_path):
    path = drafters.dense(tmp_path / "small.gguf")
    assert "not the model's first layers" in str(load("qwen3moe", draft=path).plan)
    assert "plain attention" in str(
        load("qwen35moe", draft=fixed(path, mtp_shared_kv_prompt_threshold=1)).plan
    )


@pytest.mark.parametrize("on_gpu", [False, True])
def test_the_clustered_head_searches_only_the_best_clusters(on_gpu, tiny, load, emulate):
    drafters.clusters(clusters_path(read_facts(tiny("mtp")).head, 32), tiny("mtp"), favoured=3)
    if on_gpu:
        emulate()
    llm = load(
        "mtp", n_gpu_layers=-1, draft=fixed(mtp_cluster_vocab_threshold=320, mtp_cluster_topk=1)
    )
    assert llm.plan.features["clustered head"].active
    assert {token // 32 for draft in drafts_of(llm, PROMPT) for token in draft} == {3}
    full = drafts_of(llm, PROMPT, draft=DraftConfig(mtp_cluster_vocab_threshold=321))
    assert len({token // 32 for draft in full for token in draft}) > 3
    assert drafts_of(llm, PROMPT, draft=DraftConfig(mtp_cluster_topk=10)) == full
    nearly = drafts_of(llm, PROMPT, draft=DraftConfig(mtp_cluster_topk=9))
    assert np.mean([a[0] == b[0] for a, b in zip(nearly[:10], full, strict=False)]) > 0.7
    assert text_of(llm(PROMPT, **GREEDY, **NO_ENDING)) == text_of(
        load("mtp", draft=None)(PROMPT, **GREEDY, **NO_ENDING)
    )


def test_the_size_of_a_drafters_states_does_not_sway_the_clusters(tiny, load, tmp_path):
    path = drafters.eagle3(
        tmp_path / "loud.gguf", given={"output_norm.weight": np.full(64, 1e5, np.float32)}
    )
    clusters = drafters.clusters(tmp_path / "clusters.gguf", tiny("qwen3moe"), favoured=3)
    llm = load(
        "qwen3moe",
        draft=fixed(path, cluster_path=clusters, mtp_cluster_vocab_threshold=1, mtp_cluster_topk=1),
    )
    assert {token // 32 for draft in drafts_of(llm, PROMPT) for token in draft} == {3}


def test_an_assistants_own_centroids_are_used(load, tmp_path):
    centroids = np.zeros((10, 32), np.float32)
    centroids[[2, 7], 0] = 1, -1
    shipped = {
        "masked_embd_centroids.weight": centroids,
        "masked_embd_ordering": np.arange(320, dtype=np.int32)[::-1].copy(),
    }
    path = drafters.assistant(tmp_path / "assistant.gguf", given=shipped)
    llm = load(
        drafters.gemma4(tmp_path / "gemma.gguf"),
        draft=fixed(path, mtp_cluster_vocab_threshold=1, mtp_cluster_topk=1),
    )
    clusters = {token // 32 for draft in drafts_of(llm, PROMPT) for token in draft}
    assert clusters and clusters <= {2, 7}


def test_without_cluster_weights_the_plan_says_how_to_make_them(load):
    assert "draft cluster" in str(load("mtp", draft=fixed(mtp_cluster_vocab_threshold=1)).plan)


def test_another_models_clusters_are_refused(tiny, load, tmp_path):
    path = drafters.clusters(tmp_path / "clusters.gguf", tiny("mixed-types"))
    with pytest.raises(ValueError, match="made for another model"):
        load("mtp", draft=fixed(mtp_cluster_vocab_threshold=1, cluster_path=path))


@pytest.mark.parametrize(
    "setting", [{"mtp_cluster_size": 0}, {"mtp_cluster_topk": 0}, {"n_max": 31}]
)
def test_settings_are_checked(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        DraftConfig(**setting)


def test_the_gate_stops_drafts_when_few_tokens_are_allowed(load):
    llm = load("mtp", draft=DraftConfig(adaptive=False))
    assert drafts_of(llm, PROMPT, max_tokens=15) == []
    assert len(drafts_of(llm, PROMPT, max_tokens=16)) == 1
    assert drafts_of(llm, PROMPT, max_tokens=8, draft=DraftConfig(mtp_min_output_tokens=4))


@pytest.mark.parametrize("kind", ["mtp", "eagle3"])
def test_a_lora_changes_the_drafts_alone_and_an_untrained_one_nothing(kind, tiny, load, tmp_path):
    source = kind if kind == "mtp" else drafters.eagle3(tmp_path / "drafter.gguf")
    shapes = identify(source, read_facts(tiny("mtp"))).lora_shapes
    found = []
    for path in (
        None,
        drafters.lora(tmp_path / "zero.dlra", shapes, 0),
        drafters.lora(tmp_path / "a.dlra", shapes, 0.1),
    ):
        llm = load("mtp", draft=fixed(source, drafter_lora_path=path))
        found.append((drafts_of(llm, PROMPT), llm._input_ids.tolist()))
    assert found[0] == found[1] and found[0][0] != found[2][0] and found[0][1] == found[2][1]


def test_the_samples_of_each_format_version_open(load):
    settings = {"drafter_lora_path": SAMPLES / "v1.dlra", "cluster_path": SAMPLES / "v1.clusters"}
    llm = load("mtp", draft=fixed(mtp_cluster_vocab_threshold=1, mtp_cluster_topk=1, **settings))
    assert {token // 32 for draft in drafts_of(llm, PROMPT) for token in draft} == {3}
