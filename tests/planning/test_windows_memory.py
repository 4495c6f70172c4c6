"""Plans for Qwen3.6-35B-A3B on an 8 GB card, within what Windows pins and commits."""

import dataclasses

import pytest

from llamahybrid._planning import hardware
from llamahybrid._planning.machine import Machine
from llamahybrid._planning.plan import load_request, make_plan
from llamahybrid._settings.load import LoadSettings

GIB, MIB = 1 << 30, 1 << 20


@pytest.fixture
def plan(qwen, emulate, known_rates):
    def planned(total=32, free=27, committable=100, **given):
        emulate("rtx5060ti-pcie3")
        ram = hardware.Ram(total * GIB, free * GIB, 99 * GIB, committable * GIB, total * GIB / 2)
        machine = dataclasses.replace(Machine.here(), ram=ram, given_disk_gbps=2)
        return make_plan(load_request(qwen, LoadSettings(**given)), machine)

    return planned


def vram_gib(planned):
    return planned.choice.needs.vram / GIB


def test_32_gb_pin_as_many_layers_as_half_of_the_ram_holds(plan):
    planned = plan()
    settings, layers = planned.settings, planned.planner.facts.expert_bytes
    (n_layers,) = (n for n in range(40) if 0 <= settings.pinned_bytes - sum(layers[:n]) < MIB)
    assert settings.use_mmap is False and not planned.plan.notes
    assert 12 * GIB < settings.pinned_bytes < 15 * GIB
    assert f"half of the RAM at most, so the experts of {n_layers} of 40" in planned.plan.reason
    assert planned.choice.layout.pinned == sum(layers[:n_layers]) / sum(layers)
    assert plan(**planned.plan.settings).choice.layout == planned.choice.layout


@pytest.mark.extended
def test_64_gb_pin_all_and_the_link_that_prompts_reckon_with_follows_the_share(plan, monkeypatch):
    rates = dataclasses.replace(Machine.here().probe(), link_gbps=25)
    monkeypatch.setattr(Machine, "probe", lambda _: rates)
    plans = [plan(use_mmap=True), plan(), planned := plan(total=64, free=55)]
    assert planned.choice.layout.pinned == 1 and "moe_pinned_mib" not in planned.plan.settings
    mapped, partly_pinned, pinned = (each.prefill_rates.pcie_gbps for each in plans)
    assert mapped < partly_pinned < pinned == pytest.approx(25)


@pytest.mark.extended
def test_pinned_experts_give_way_to_the_commit_limit_before_the_cache_does(plan):
    planned = plan(committable=16)
    assert planned.plan.placement == "hybrid" and vram_gib(planned) > 7
    assert 13 < vram_gib(planned) + planned.settings.pinned_bytes / GIB < 15.25
    assert "commit limit" in planned.plan.reason and planned.settings.n_batch > 512


def test_vram_counts_against_the_commit_limit(plan):
    planned = plan(committable=7)
    assert 5 < vram_gib(planned) < 6.25 and planned.settings.use_mmap is None
    assert "a larger page file" in planned.plan.notes[0]


@pytest.mark.extended
def test_the_ram_for_experts_on_disk_counts_against_it(plan):
    planned = plan(total=16, free=12, committable=16)
    assert 14 < vram_gib(planned) + planned.choice.needs.host.total / GIB <= 15.25
    assert planned.settings.moe_ram_mib and "a larger page file" in planned.plan.notes[0]


@pytest.mark.extended
def test_the_page_cache_takes_over_where_little_can_be_committed(plan):
    planned = plan(total=16, free=12, committable=10)
    assert not planned.settings.moe_ram_mib and planned.settings.use_mmap is None
    assert any("a larger page file" in note for note in planned.plan.notes)


@pytest.mark.extended
def test_settings_beyond_the_commit_limit_are_refused_with_the_cure(plan):
    sizes = {"n_cpu_moe": 40, "n_ctx": 4096, "n_ubatch": 128, "n_gpu_layers": -1}
    with pytest.raises(ValueError, match=r"leaves 16,384 MiB \(a larger page.*use_mmap=True would"):
        plan(committable=16, use_mmap=False, **sizes)


def test_without_a_gpu_the_copy_of_the_dense_weights_counts_against_it(qwen):
    request = load_request(qwen, LoadSettings(n_ctx=512, draft=None))
    ram = hardware.Ram(64 * GIB, 60 * GIB, 99 * GIB, request.facts.dense_bytes, 32 * GIB)
    with pytest.raises(ValueError, match="commit limit"):
        make_plan(request, dataclasses.replace(Machine.here(), ram=ram))
