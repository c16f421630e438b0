"""The linux driver's end in the agent, on the kernel's own groups in a namespace of the test's."""

import ctypes
import json
import os
from itertools import groupby

import pytest

from harness import skip_without_privilege
from paceline.api.orders import AgentConfig
from paceline.api.paths import Cut, PathPlan, Pin
from paceline_agent.paths import nexthops
from paceline_agent.paths.nexthops import RouteError
from paceline_agent.paths.steering import Steering
from paceline_lab.host import run
from simulated_fabric import PATHS, fabric

_CLONE_NEWNET = 0x40000000
UNEVEN = "group 1,2/2,2/3/4 type resilient buckets 128 idle_timer 60"


def ip(*commands):
    return run("ip", "-json", "-batch", "-", stdin="\n".join(commands) + "\n")


@pytest.fixture
def steering(tmp_path):
    """Groups 101 to 103 lead to the Fabric's other nodes. Group 200 is someone else's."""
    skip_without_privilege()
    libc, home = ctypes.CDLL(None), os.open("/proc/thread-self/ns/net", os.O_RDONLY)
    assert libc.unshare(_CLONE_NEWNET) == 0
    try:
        for hop, path in enumerate(PATHS, 1):
            ip(
                f"link add up-{path} up type veth peer name far-{path}",
                f"link set far-{path} up",
                f"nexthop add id {hop} dev up-{path}",
            )
        ip(*(f"nexthop add id {group} {UNEVEN}" for group in (101, 102, 103, 200)))
        yield Steering(tmp_path)
    finally:
        assert libc.setns(home, _CLONE_NEWNET) == 0
        os.close(home)


def config(pins=(), partners=("n1", "n2"), **weights):
    cuts = tuple(Cut(path=path, weight=weight) for path, weight in weights.items())
    plan = PathPlan(cuts=cuts, pins=pins)
    return AgentConfig(
        revision="", node="n0", key="", spec=fabric().spec, partners=partners, plan=plan
    )


def members():
    return {id_: dict(group.members) for id_, group in nexthops.read_table().groups.items()}


def test_only_the_jobs_groups_change_and_a_restarted_agent_restores_them_exactly(
    steering, tmp_path
):
    before, usual = ip("nexthop list"), members()
    steering.follow(config(a=0, c=50))
    assert members() == usual | {id_: {2: 200, 3: 50, 4: 100} for id_ in (101, 102)}
    assert nexthops.read_table().groups[101].idle_timer == 0

    Steering(tmp_path).restore()
    assert ip("nexthop list") == before


def test_the_last_path_whose_link_is_up_is_never_drained(steering):
    steering.follow(config(a=0, b=0))
    ip("link set up-c down")
    steering.follow(config(a=0, b=0, d=0))

    assert members()[101] == {1: 2, 2: 2, 4: 1}


def test_what_a_groups_owner_writes_meanwhile_is_what_is_restored(steering):
    steering.follow(config(a=0))
    ip("nexthop replace id 101 group 1,7/2,7/3,7 type resilient")
    steering.follow(config(a=0))
    assert 1 not in members()[101]

    steering.restore()
    assert members()[101] == {1: 7, 2: 7, 3: 7}


def test_a_plan_that_fails_half_way_is_rolled_back(steering, monkeypatch):
    before, replace_groups = members(), nexthops.replace_groups

    def lose_a_group_midway(groups):
        monkeypatch.undo()
        first, *rest = groups
        replace_groups([first])
        ip("nexthop delete id 102", "nexthop add id 102 group 1/2")
        replace_groups(rest)

    monkeypatch.setattr(nexthops, "replace_groups", lose_a_group_midway)
    with pytest.raises(RouteError):
        steering.follow(config(a=0))
    assert members()[101] == before[101]


@pytest.mark.parametrize(
    ("commands", "words"),
    [([], "no next-hop group 102"), (["nexthop add id 102 group 1/2"], "not resilient")],
)
def test_a_group_that_cannot_be_steered_is_named_and_nothing_changes(steering, commands, words):
    ip("nexthop delete id 102", *commands)
    before = members()

    with pytest.raises(RouteError, match=words):
        steering.follow(config(a=0))
    assert members() == before


def test_a_pin_gives_each_path_one_range_of_buckets(steering):
    pin = Pin(node="n0", peer="n1", paths=("c", "a", "d", "b"), weights=(18, 200, 36, 2))
    steering.follow(config(pins=(pin,)))

    hops = [entry["bucket"]["nhid"] for entry in json.loads(ip("nexthop bucket list id 101"))]
    ranges = [(hop, len(list(buckets))) for hop, buckets in groupby(hops)]
    assert ranges == [(3, 9), (1, 100), (4, 18), (2, 1)]
