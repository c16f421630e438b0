"""From probes to a Fabric's plan."""

import random
from collections import Counter

import pytest

from paceline.api.diagnosis import PathTrouble
from paceline.api.paths import Cut, PathPlan
from paceline.api.policy import Mode
from paceline.fabric.flows import Stream, Traffic
from paceline.fabric.signs import Sign
from paceline.fabric.strategies.spray import Spray
from paceline.fabric.strategies.spreading import reroute
from paceline.fabric.strategies.strategy import Choices
from paceline.fabric.tenants import MAX_PEERS, Tenant, probe_peers
from paceline.fabric.validation import written_problem
from paceline.wire.paths import BusyBucket, Misconfiguration, PathReport, ProbeResult, UplinkLoad
from simulated_fabric import PATHS, SimulatedFabric, fabric

TROUBLES = {
    "Narrow": {"mbps": 20},
    "Delayed": {"rtt_ms": 10},
    "Lossy": {"loss": 0.2},
    "Dead": {"loss": 1},
}


def weights_of(lab, path):
    return [plan.weight(path) for plan in lab.plans]


@pytest.mark.parametrize("scope", [(), ("n1",), ("n1", "n2")], ids=["whole", "uplink", "pair"])
@pytest.mark.parametrize("trouble", TROUBLES)
def test_a_fault_is_named_and_drained_where_it_is_and_no_wider(trouble, scope):
    lab = SimulatedFabric().run(1).spoil("b", *scope, **TROUBLES[trouble]).run(6)

    assert lab.faults == [("b", scope, trouble)]
    assert lab.cuts == {("b", *scope): 0}


@pytest.mark.parametrize(("dead", "shown"), [(False, None), (True, 100)])
def test_a_path_shows_no_loss_until_it_is_answered_or_dead(monkeypatch, dead, shown):
    def first_probe(peer, path, *_):
        return ProbeResult(peer=peer, path=path, sent=1, lost=1, dead=dead)

    monkeypatch.setattr("simulated_fabric.probe_result", first_probe)

    assert {path.lost_percent for path in SimulatedFabric().run(1).status.paths} == {shown}


@pytest.mark.parametrize("nodes", [3, 40])
def test_one_nodes_uplink_is_not_taken_for_the_whole_path(nodes):
    lab = SimulatedFabric(nodes).spoil("b", "n1", loss=0.3).run(5)

    assert lab.faults == [("b", ("n1",), "Lossy")]


@pytest.mark.parametrize("wire", [{"mbps": 130}, {"rtt_ms": 1.5}, {"loss": 0.002}, {"marks": 0.5}])
def test_flow_acts_only_for_a_clearly_better_path(wire):
    assert SimulatedFabric().spoil("b", **wire).run(20).plans == []


def test_flow_keeps_slow_paths_if_their_flows_would_crowd_the_rest_even_more():
    lab = SimulatedFabric()
    lab.flows = [("n0", "n1", 0.1 + n / 4, path) for n, path in enumerate(PATHS)]
    lab.run(11).spoil("abc", mbps=70).run(5)

    assert ["no sooner" in fault.held for fault in lab.status.faults] == [True] * 3
    assert lab.spoil("b", mbps=20).run(3).cuts == {("b",): 0}


@pytest.mark.parametrize(
    ("wire", "weight"),
    [({"mbps": 50}, 0), ({"marks": 0.4}, 60), ({"loss": 1}, 0)],
)
def test_with_no_flow_in_sight_spray_drains_or_weighs_marks_and_holds_its_weight_through_noise(
    wire, weight
):
    lab = SimulatedFabric(strategy="Spray").run(1).spoil("b", **wire).run(20)

    assert weights_of(lab, "b") == [pytest.approx(weight, rel=0.2)]


@pytest.mark.parametrize(("flows", "weight"), [(None, 0), (1, 0), (15, 0), (64, 12)])
def test_spray_thins_a_much_slower_path_only_if_it_sees_many_flows(flows, weight):
    sign = Sign(PathTrouble.NARROW, "", speed=0.25, capacity=0.25, marks=0.5)
    assert Spray().weight(sign, Choices(paths=4, healthy=3, flows=flows), present=100) == weight


@pytest.mark.parametrize(("flows", "weight"), [(1, 0), (3, 0), (4, 100)])
def test_spray_moves_a_few_flows_off_a_marked_path_only_if_the_others_have_room(flows, weight):
    sign = Sign(PathTrouble.MARKED, "", speed=1, capacity=1, marks=0.4)
    assert Spray().weight(sign, Choices(paths=4, healthy=3, flows=flows), present=100) == weight


@pytest.mark.parametrize(
    ("strategy", "steps"), [("Flow", [0, 25, 50, 100]), ("Spray", [0, 30, 51, 66, 76, 83, 88, 100])]
)
def test_a_path_comes_back_gradually_after_its_hold(strategy, steps):
    lab = SimulatedFabric(strategy=strategy, limits={"holdSeconds": 12})
    lab.run(1).spoil("b", loss=1).run(4).recover()

    assert lab.seconds_until(lambda: len(lab.plans) > 1) == 13
    lab.seconds_until(lambda: lab.status.restored)
    assert weights_of(lab, "b") == steps
    assert [path.health for path in lab.status.paths] == ["Healthy"] * 4


@pytest.mark.parametrize("fully_back", [False, True])
def test_a_flapping_path_stays_out_longer_each_time(fully_back):
    lab, holds = SimulatedFabric(limits={"holdSeconds": 4}).run(1), []
    for _ in range(3):
        lab.spoil("b", loss=1).run(3).recover()
        holds.append(lab.seconds_until(lambda: lab.status.plan.weight("b") > 0) - 1)
        lab.run(4 * fully_back)

    assert holds == [4, 8, 16]


def test_the_tail_of_a_dead_path_is_not_taken_for_a_milder_fault():
    lab = SimulatedFabric(strategy="Spray").run(1)
    lab.spoil("b", loss=1).run(3).spoil("b", loss=0.4).run(3)
    assert (lab.faults, lab.cuts) == ([("b", (), "Dead")], {("b",): 0})

    assert lab.run(30).faults == [("b", (), "Lossy")]


@pytest.mark.parametrize("nodes", [3, 4, 12])
@pytest.mark.parametrize("trouble", TROUBLES)
def test_a_node_whose_every_path_is_bad_is_reported_and_moves_no_route(trouble, nodes):
    lab = SimulatedFabric(nodes).spoil(PATHS, "n1", **TROUBLES[trouble]).run(5)

    assert lab.reason("PathsHealthy") == "EveryPathBad"
    assert "of n1 is" in lab.status.condition("PathsHealthy").message
    assert lab.plans == []


def test_loss_on_every_path_is_put_down_to_the_load_but_a_dead_path_is_still_left():
    lab = SimulatedFabric().spoil(PATHS, loss=0.1).run(6)
    assert (lab.reason("PathsHealthy"), lab.plans) == ("EveryPathBad", [])

    assert lab.spoil("c", loss=1).run(4).cuts == {("c",): 0}


def test_a_links_own_queue_is_no_fault():
    lab = SimulatedFabric()
    lab.flows = [("n0", "n1", 0.5, "b")]

    assert lab.spoil("b", "n0", rtt_ms=30, loss=0.1).run(8).faults == []


def test_heavy_loss_with_no_queue_is_a_fault_however_busy_the_link():
    lab = SimulatedFabric()
    lab.flows = [(f"n{n}", f"n{(n + 1) % 4}", 0.5, "b") for n in range(4)]

    assert lab.spoil("b", loss=0.2).run(5).faults == [("b", (), "Lossy")]


def test_a_silent_agent_neither_makes_a_fault_nor_ends_one():
    lab = SimulatedFabric(limits={"holdSeconds": 1}).spoil("b", "n1", mbps=20).run(6)
    lab.silent = {"n1"}

    assert lab.run(15).cuts == {("b", "n1"): 0}
    assert lab.reason("PathsHealthy") == "BadPath"


def test_the_mildest_fault_stays_in_use_for_the_least_number_of_paths():
    lab = SimulatedFabric(limits={"minPaths": 2}).spoil("a", mbps=40).spoil("b", mbps=20).run(4)
    lab.spoil("c", "n2", loss=1).run(6)

    assert lab.cuts == {("b",): 0, ("c", "n2"): 0}
    assert "minPaths" in lab.status.faults[0].held


@pytest.mark.parametrize("seed", range(6))
def test_no_mixture_of_faults_leaves_two_nodes_without_a_path(seed):
    dice, lab = random.Random(seed), SimulatedFabric(seed=seed)
    for _ in range(7):
        scope = sorted(dice.sample(lab.tenants[0].nodes, dice.randrange(3)))
        lab.spoil(dice.choice(PATHS), *scope, **dice.choice(list(TROUBLES.values()))).run(4)

    pairs = [(a, b) for a in lab.tenants[0].nodes for b in lab.tenants[0].nodes]
    assert all(any(p.weight(path, pair) for path in PATHS) for p in lab.plans for pair in pairs)
    assert lab.plans


def test_a_watched_job_that_holds_back_anothers_repair_is_named_until_it_is_overruled():
    lab, watched = SimulatedFabric(), Tenant("shy", ("n2", "n3"), Mode.OBSERVE)
    lab.tenants = [watched]
    lab.run(1).spoil("a", loss=1).run(6)
    assert not lab.status.condition("FreeToRepair")

    lab.tenants = [watched, Tenant("keen", ("n0", "n1"))]
    held = lab.run(3).status.condition("FreeToRepair")
    assert (lab.cuts, held.reason) == ({}, "HeldByWatchedJobs")
    assert all(words in held.message for words in ("path a", "shy", "moveWatchedJobs"))
    assert any(event.reason == held.reason and event.warning for event in lab.events)

    lab.fabric = lab.fabric.replace(spec=lab.fabric.spec.replace(move_watched_jobs=True))
    assert (lab.run(2).cuts, lab.reason("FreeToRepair")) == ({("a",): 0}, "NotHeld")
    lab.tenants = [watched]
    assert lab.run(2).cuts == {}


def test_only_the_jobs_that_a_cut_would_move_have_a_say_and_it_ends_with_the_last():
    lab = SimulatedFabric(6)
    keen, watched = (
        Tenant("keen", ("n0", "n1", "n2")),
        Tenant("shy", ("n3", "n4", "n5"), Mode.OBSERVE),
    )
    lab.tenants = [keen, watched]
    lab.spoil("a", mbps=20).spoil("b", "n1", mbps=20).run(6)
    assert lab.cuts == {("b", "n1"): 0}
    assert lab.status.faults[0].waits_for == ("shy",)

    lab.tenants = [Tenant("heir", watched.nodes)]
    assert lab.run(2).cuts == {("a",): 0}
    lab.tenants = []
    assert lab.run(2).status.restored


def test_a_plan_that_is_never_read_back_is_rolled_back_and_retried_ever_more_slowly():
    lab = SimulatedFabric().spoil("a", mbps=20).run(4)
    lab.obeys, pauses = False, []
    lab.spoil("b", mbps=20)
    for _ in range(2):
        lab.seconds_until(lambda: lab.status.retry_at)
        assert lab.status.plan.cuts == (Cut(path="a", weight=0),)
        pauses.append(lab.seconds_until(lambda: not lab.status.retry_at))
    assert pauses == [60, 120]

    lab.obeys = True
    assert (lab.run(2).cuts, lab.status.rollbacks) == ({("a",): 0, ("b",): 0}, 0)


def test_a_problem_stops_new_cuts_and_release_ends_them_all():
    lab = SimulatedFabric().spoil("a", mbps=20).run(4)
    lab.problem = Misconfiguration("UnknownNode", "")
    assert lab.spoil("b", mbps=20).run(5).cuts == {("a",): 0}

    lab.released = True
    assert lab.run(2).status.restored


@pytest.mark.parametrize("mode", [Mode.AUTO, Mode.APPROVE])
def test_a_dry_run_plans_and_changes_nothing(mode):
    lab = SimulatedFabric(dryRun=True)
    lab.tenants = [Tenant("team/job", lab.tenants[0].nodes, mode, consents=())]

    lab.spoil("a", mbps=20).run(4)

    assert lab.decision.dry_run_plan == PathPlan(cuts=(Cut(path="a", weight=0),))
    assert lab.plans == []


def test_a_restarted_operator_keeps_the_plan_and_a_steady_fault_costs_no_writes():
    lab = SimulatedFabric().spoil("a", mbps=20).run(5)
    status = lab.status
    lab.restart_operator()

    assert lab.run(20).status == status


@pytest.mark.parametrize(
    "flows",
    [
        pytest.param([("n0", "n1", 0.2, "a"), ("n0", "n2", 0.99, "a")], id="leaving"),
        pytest.param([("n0", "n2", 0.2, "a"), ("n1", "n2", 0.01, "a")], id="arriving"),
        pytest.param([("n0", "n1", p / 128, "a") for p in (8.5, 9.5, 99.5)], id="one pair"),
    ],
)
def test_colliding_flows_each_get_a_path_of_their_own(flows):
    lab = SimulatedFabric()
    lab.flows = flows
    lab.seconds_until(lambda: lab.status.collision and lab.status.collision.parted_mbps)

    assert sum(
        sum(x.sent_mbps for x in lab.report(n, ()).loads) for n in ("n0", "n1")
    ) == 200 * len(flows)
    assert all(sorted(pin.paths) == list(PATHS) for pin in lab.routes.pins)
    assert len(lab.run(20).plans) == 1


def test_flows_are_not_parted_before_the_nodes_at_both_ends_have_reported():
    lab = SimulatedFabric()
    lab.flows = [("n0", "n1", 0.2, "a"), ("n0", "n2", 0.7, "a"), ("n1", "n0", 0.5, "c")]
    lab.flows += [("n2", "n3", 0.2, "b"), ("n2", "n3", 0.7, "b")]
    lab.silent = {"n0"}
    assert not lab.run(10).status.collision

    lab.silent = set()
    lab.seconds_until(lambda: lab.routes.pins)

    assert {pin.node for pin in lab.routes.pins} == {"n0", "n2"}


def test_pins_that_gain_nothing_are_dropped_and_not_tried_again():
    lab = SimulatedFabric()
    lab.flows, lab.pins_help = [("n0", "n1", 0.2, "a"), ("n0", "n2", 0.7, "a")], False

    assert [bool(plan.pins) for plan in lab.run(60).plans] == [True, False]


def test_pins_give_way_to_a_fault():
    lab = SimulatedFabric()
    lab.flows = [("n0", "n1", 0.2, "a"), ("n0", "n2", 0.7, "a")]
    lab.seconds_until(lambda: lab.routes.pins)

    assert lab.spoil("b", loss=1).run(4).cuts == {("b",): 0}
    assert not any("b" in pin.paths for pin in lab.routes.pins)


def test_the_flows_of_a_drained_path_go_where_there_is_room_until_it_comes_back():
    lab = SimulatedFabric(limits={"holdSeconds": 1})
    lab.flows = [("n0", "n1", 0.2, "b"), ("n0", "n2", 0.7, "a"), ("n3", "n1", 0.5, "c")]
    lab.run(7).spoil("b", loss=1).run(4)
    assert [load.sent_mbps for load in lab.report("n0", ()).loads] == [200, 0, 0, 200]
    assert len(lab.plans) == 1

    lab.recover().seconds_until(lambda: lab.status.plan.weight("b"))
    assert lab.status.plan.pins == ()


def test_acknowledgements_are_kept_out_of_the_large_flows_queues():
    ring = [Stream(f"n{n}", f"n{(n + 1) % 4}", 0.5, "a") for n in range(4)]
    back = [Stream(flow.peer, flow.node, 0.5, "a") for flow in ring]

    pins = reroute(Traffic(tuple(ring), tuple(back), {}, 200), lambda *_: "abc")

    heaviest = {pin.paths[pin.weights.index(max(pin.weights))] for pin in pins}
    assert ([(pin.node, pin.peer) for pin in pins], heaviest) == ([s[:2] for s in back], {"b"})


def test_a_stream_of_acknowledgements_is_no_large_flow():
    def report(sent, received, *peers):
        buckets = tuple(BusyBucket(peer=peer, path="a", position=0.5) for peer in peers)
        load = UplinkLoad(path="a", sent_mbps=sent, received_mbps=received)
        return [PathReport(revision="", loads=(load,), buckets=buckets)]

    history = {"n0": report(181, 1, "n1", "n2"), "n1": report(1, 180, "n0"), "n2": report(0, 1)}

    assert [flow[:2] for flow in Traffic.of(history, 200).flows] == [("n0", "n1")]


def test_probing_is_mutual_bounded_and_crosses_the_spines_at_any_size():
    spec = fabric(512).spec
    nodes = tuple(node.replace(leaf=f"leaf-{n // 32}") for n, node in enumerate(spec.nodes))
    spec, names = spec.replace(nodes=nodes), tuple(node.name for node in nodes)
    peers = probe_peers(spec, [Tenant("a", names), Tenant("b", names[::3])])

    assert max(Counter(map(len, peers.values()))) == MAX_PEERS
    assert all(peers[name] for name in names)
    leaf = {node.name: node.leaf for node in nodes}
    assert all(a in peers[b] and leaf[a] != leaf[b] for a in peers for b in peers[a])


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"name": "n0"}, "Two nodes have the name n0"),
        ({"group": None}, "n1 has no group"),
        ({"addresses": ("10.0.0.1",)}, "Two addresses are 10.0.0.1"),
        ({"addresses": ("10.1.0.1", "10.2.0.1")}, "each of the 4 paths"),
    ],
)
def test_a_mistake_in_a_fabric_is_named(change, words):
    spec = fabric(2).spec
    wrong = spec.replace(nodes=(spec.nodes[0], spec.nodes[1].replace(**change)))

    assert written_problem(spec, []) is None
    assert words in written_problem(wrong, []).message


def test_a_node_whose_addresses_were_just_edited_is_unverified_and_not_cut():
    lab = SimulatedFabric().run(5)
    first, *others = lab.fabric.spec.nodes
    nodes = first.replace(addresses=("10.9.9.9",)), *others
    lab.fabric = lab.fabric.replace(spec=lab.fabric.spec.replace(nodes=nodes))

    lab.run(1).spoil("c", first.name, loss=1).run(30)

    assert (lab.faults, lab.cuts, lab.reason("PathsHealthy")) == ([], {}, "Unverified")


def test_a_path_that_was_never_seen_to_work_is_unverified_and_not_cut():
    lab = SimulatedFabric().spoil("c", loss=1).run(60)

    assert (lab.faults, lab.cuts) == ([], {})
    assert [path.name for path in lab.status.paths if path.health == "Unverified"] == ["c"]

    lab.recover().run(15).restart_operator()
    assert lab.spoil("c", loss=1).run(15).cuts == {("c",): 0}
