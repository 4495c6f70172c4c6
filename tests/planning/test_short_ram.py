"""Plans for Qwen3.6-35B-A3B's whole header: on too little RAM, and for an agent."""

import dataclasses
import json

import pytest
from support.processes import run_command

from llamahybrid._cli import plan as plan_command
from llamahybrid._planning import hardware
from llamahybrid._planning.machine import Machine
from llamahybrid._planning.plan import load_request, make_plan, plan_for_agents
from llamahybrid._settings.load import LoadSettings


@pytest.fixture
def plan(qwen, known_rates):
    def planned(free_mib, how=make_plan, disk_gbps=2, **given):
        ram = hardware.Ram(max(16000, free_mib) << 20, free_mib << 20, 1 << 36)
        machine = dataclasses.replace(Machine.here(), ram=ram, given_disk_gbps=disk_gbps)
        return how(load_request(qwen, LoadSettings(**given)), machine)

    return planned


@pytest.mark.parametrize("placement", ["cpu", "hybrid"])
def test_the_disk_is_used_only_when_the_free_ram_is_short(placement, plan, emulate):
    if placement == "hybrid":
        emulate("rtx5060ti-pcie3")
    short, ample = plan(12000), plan(28000)
    assert short.plan.placement == placement and not short.plan.notes
    assert 9000 < short.plan.memory["host"]["total"] < 12000 and short.settings.use_mmap is False
    assert short.settings.moe_cache_profile and ample.settings.moe_ram_mib is None
    assert short.token_seconds > ample.token_seconds
    assert plan(12000, disk_gbps=0.5).disk_seconds == pytest.approx(4 * short.disk_seconds, rel=0.2)


def test_what_is_given_stays(plan):
    assert plan(28000, moe_ram_mib=3000).choice.layout.ram_bytes == 3000 << 20
    assert "again and again" in plan(12000, moe_ram_mib=0).plan.notes[0]
    with pytest.raises(ValueError, match=r"moe_ram_mib=\d+ would fit"):
        request = load_request(plan(28000).planner.request.path, LoadSettings(moe_ram_mib=16000))
        make_plan(
            request, dataclasses.replace(Machine.here(), ram=hardware.Ram(*[12000 << 20] * 3))
        )


def test_an_agent_gets_64k_where_that_costs_little(plan, emulate):
    emulate("rtx5060ti-pcie3")
    usual, served = plan(28000), plan(28000, plan_for_agents)
    assert usual.settings.n_ctx < served.settings.n_ctx == 65536
    assert 0.9 < usual.token_seconds / served.token_seconds < 1
    assert plan(28000, plan_for_agents, n_ctx=4096).settings.n_ctx == 4096
    assert plan(12000, plan_for_agents).settings.n_ctx == 32768
    assert plan(14000, plan_for_agents, disk_gbps=0.05).settings.n_ctx == usual.settings.n_ctx


def test_plan_prices_the_disk_a_smaller_quant_and_more_context(qwen):
    flags = ["plan", qwen, "--vram-mib", 8192, "--ram-mib", 9000, "--disk-gbps", 0.5]
    report = json.loads(run_command(*flags, "--json").stdout)
    assert all(
        part in plan_command._speeds(report) for part in ("at 0.5 GB/s", "A quant of", "-ctk q8_0")
    )
    disk, speed = report["disk"], report["predicted"][0]["decode_tps"]
    assert disk["bytes_per_token"] / 0.5e9 * speed == pytest.approx(disk["share_of_token"])
    (plain,) = (row for row in report["longer_contexts"] if row["n_ctx"] == 65536)
    assert plain["decode_tps"] < report["quantised_kv"][0]["decode_tps"] < speed
