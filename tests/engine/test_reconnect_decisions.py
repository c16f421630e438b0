"""When `Reconnect` draws fresh connections, how many, and what becomes of a draw."""

import random
from dataclasses import replace
from datetime import timedelta
from io import BytesIO

import pytest

from paceline.api.policy import Mode, RemedyName, StragglerPolicySpec
from paceline.detect.start_check import SECOND_CHECK
from paceline.recording import entries
from paceline.remedies.reconnect_odds import candidates_needed, chance_of_success, odds_by_group
from paceline.telemetry.probes import TroubledLink
from paceline.wire.directive import Directive, DirectiveError
from paceline.wire.links import Link
from paceline.wire.reconnect import Draw, Reconnection, ReconnectRecord
from simulation import DataParallelJob, PipelineJob

RECONNECT = RemedyName.RECONNECT
PROBED, SPINES = 24, 4
ACTIVE, NO_WINNER = (RECONNECT, "Active", "Verified"), (RECONNECT, "Withdrawn", "NoWinner")


def policy(**modes):
    remedies = {name: {"mode": mode} for name, mode in modes.items()}
    return StragglerPolicySpec.model_validate({"remedies": remedies})


def answered(request, group, candidates_ms):
    """The ranks' record of a draw in which the present connections took 100 ms."""
    draw = Draw(
        group=group,
        present_ms=100,
        candidates_ms=candidates_ms,
        has_switched=min(candidates_ms) < 75,
    )
    return ReconnectRecord(number=request.number, stall_ms=3 * sum(candidates_ms), draws=(draw,))


class HashedJob(DataParallelJob):
    """Each set of connections is slow or not as a whole. The job's own is set 0."""

    def __init__(self, ranks=4, **settings):
        self.slow_sets, self.slowdown, self.candidates_are_slow = set(), 10, False
        self.troubled_nodes = set()
        """Those with a slow uplink, which a quarter of their connections take."""
        self.in_use, self.stalled_ms, self._stall_ms = 0, 0, 0
        super().__init__(ranks, spines=SPINES)
        self.set(**{"policy": policy(multipath="Off")} | settings)

    def spoil(self, nodes=(1,), **settings):
        return self.set(troubled_nodes=set(nodes), slow_sets={0, self.in_use}, **settings)

    def _switch_to(self, directive):
        super()._switch_to(directive)
        request = directive.reconnect
        if not request:
            self.in_use = 0
        elif request.number > self.route.reconnect.number:
            times = (100,) * request.candidates if self.candidates_are_slow else (100, 10)
            self.route = replace(self.route, reconnect=answered(request, "world", times))
            self._stall_ms = self.route.reconnect.stall_ms
            self.in_use = self.in_use if self.candidates_are_slow else request.number

    def _run_step(self):
        measured = super()._run_step()
        self.step_ms += self._stall_ms
        self.stalled_ms, self._stall_ms = self.stalled_ms + self._stall_ms, 0
        return measured

    def _own_mbps(self, a, b):
        mbps = super()._own_mbps(a, b)
        return mbps / self.slowdown if self.in_use in self.slow_sets else mbps

    def _probe(self, rank):
        def counted(link):
            slow = PROBED // SPINES if {rank, link.peer} & self.troubled_nodes else 0
            return link._replace(
                group="world", is_troubled=bool(slow), connections=PROBED, slow_connections=slow
            )

        return tuple(map(counted, super()._probe(rank)))


def spoilt(nodes=(1,), ranks=4, steps=16, **settings):
    return HashedJob(ranks).run(14).spoil(nodes, **settings).run(steps)


def plan_of(job):
    return job.remediations[-1].spec.proposal.reconnect


@pytest.mark.parametrize("ranks", [4, 16])
def test_one_slow_uplink_has_the_same_odds_at_any_size_and_is_repaired(ranks):
    job = spoilt(ranks=ranks)

    assert job.endings == [ACTIVE]
    assert (plan_of(job).groups, plan_of(job).odds_percent) == (("world",), 56)
    assert (job.status.health, job.status.findings) == ("Healthy", ())
    said = " ".join(decision.message for decision in job.status.decisions)
    assert "in process group world the best of 2 took 10.0 ms, against 100.0 ms" in said


def test_a_draw_goes_on_past_a_candidate_in_which_two_flows_share_a_path():
    assert 10 < plan_of(spoilt()).healthy_percent < 20


def test_the_job_is_never_put_back_on_connections_that_may_still_be_slow():
    job = spoilt().set(troubled_nodes=set())
    job.restart_operator()
    job.run_for(30).fall_silent(3600)
    job.run(20)

    assert (job.endings, job.in_use) == ([ACTIVE], 1)
    assert job.status.time_account.winning == 0  # nothing shows that the fault has lasted


def test_reverting_it_by_hand_returns_the_job_to_its_own_connections():
    job = spoilt()
    job.annotate("paceline.dev/revert", job.remediations[0].metadata.name)

    assert job.run(2).in_use == 0


def test_new_connections_that_turn_slow_are_drawn_again_with_no_step_on_the_old_ones():
    job = spoilt().run(20)
    first = len(job.followed)

    job.spoil(nodes=(2,)).run(20)

    assert job.endings == [(RECONNECT, "Withdrawn", "Replaced"), ACTIVE]
    assert all(directive.reconnect for directive in job.followed[first:])
    assert (job.in_use, job.status.health) == (2, "Healthy")


def test_a_second_draw_that_finds_nothing_leaves_the_first_in_force():
    job = spoilt().run(20).spoil(candidates_are_slow=True).run(16)

    assert (job.endings, job.in_use) == ([ACTIVE, NO_WINNER], 1)
    assert job.directive.instructions[0].remediation == job.remediations[0].metadata.name


def test_with_no_good_path_to_find_draws_take_ever_less_of_the_jobs_time():
    job = spoilt(candidates_are_slow=True, steps=0, slowdown=60)
    began = job.now
    job.run_for(900).restart_operator()
    job.run_for(900)

    starts = [each.status.started_at for each in job.remediations]
    assert job.endings == [NO_WINNER] * 4
    assert starts[3] - starts[2] > 3 * (starts[1] - starts[0])
    assert timedelta(milliseconds=job.stalled_ms) < 0.025 * (job.now - began)
    assert "the best of 14 took 100.0 ms, against 100.0 ms" in job.remediations[0].status.message
    assert "found nothing better, so it waits until" in job.why_not(RECONNECT)


def test_a_whole_spine_under_a_large_ring_is_declined_with_the_figures():
    job = spoilt(nodes=range(16), ranks=16)

    assert not job.remediations
    assert job.why_not(RECONNECT) == (
        "the odds are poor: 96 of 384 connections were slow, on 16 of the links of process group "
        "world, so a fresh set has odds of 1%, and 16 sets would repair the job "
        "with a chance of 15%"
    )


def test_a_whole_spine_under_a_small_ring_goes_to_multipath_first_and_else_is_drawn_for():
    assert spoilt(nodes=range(4)).endings == [ACTIVE]
    assert spoilt(nodes=range(4), policy=policy()).remediations[0].spec.remedy == "Multipath"


def test_a_link_that_is_slow_on_every_path_is_declined():
    job = HashedJob(policy=policy(reorderRing="Off", multipath="Off", reconnect="Auto")).run(14)
    job.set(slow_links={frozenset((1, 2)): 20}).run_for(70)

    assert not job.remediations
    assert "between ranks 1 and 2 were slow" in job.why_not(RECONNECT)


def test_a_fabric_that_is_slow_throughout_is_declined():
    job = HashedJob().run(14).set(link_mbps=20).run_for(70)

    assert (job.remediations, job.why_not(RECONNECT)) == (
        [],
        "the probe's fresh connections were all slow too",
    )


def test_a_collision_that_no_probe_shows_is_drawn_for_once_it_has_lasted():
    job = spoilt(nodes=(), slowdown=2)
    assert "collision only after" in job.why_not(RECONNECT)

    assert job.run_for(65).endings == [ACTIVE]


@pytest.mark.parametrize(
    ("fields", "why"),
    [
        ({"reconnect": ReconnectRecord(obstacle="it is on InfiniBand")}, "it is on InfiniBand"),
        ({"unmovable": (("world", "a graph"),)}, "process group world cannot be moved: a graph"),
        ({"reconnect": ReconnectRecord(connections_a_link=8)}, "the odds are poor"),
    ],
)
def test_what_the_ranks_say_of_their_network_and_their_groups_is_heeded(fields, why):
    job = HashedJob()
    job.route = replace(job.route, **fields)
    job.run(14).spoil().run(16)

    assert not job.remediations
    assert why in job.why_not(RECONNECT)


def test_a_job_that_keeps_its_bits_is_served():
    job = HashedJob()
    job.route = replace(job.route, keeps_bits=True)

    assert job.run(14).spoil().run(16).endings == [ACTIVE]


class HashedPipeline(PipelineJob):
    def __init__(self, slow_connections):
        super().__init__(replicas=2)
        self.slow_connections = slow_connections

    def _switch_to(self, directive):
        super()._switch_to(directive)
        if directive.probe:
            self.collectives = replace(self.collectives, probe=directive.probe.time)
        if directive.reconnect:
            record = answered(directive.reconnect, "pipeline 1", (10,))
            self.collectives = replace(self.collectives, reconnect=record)
            self.recover()

    def _rank_step(self, replica, stage, timings, spans_ms):
        step = super()._rank_step(replica, stage, timings, spans_ms)
        rank, slow = 4 * replica + stage, 0
        if rank == 5:
            slow = self.slow_connections
        link = Link(
            rank + 1, 4, 0, 1000, None, True, bool(slow), f"pipeline {replica}", "transfers"
        )
        if stage < 3 and self.collectives.probe:
            links = (link._replace(connections=PROBED, slow_connections=slow),)
            step.parts["collectives"] = replace(self.collectives, links=links)
        return step


def test_a_pipelines_link_with_a_slow_path_is_drawn_for_in_its_own_group_alone():
    job = HashedPipeline(slow_connections=6).run(12)
    job.delay(1, 100, gaps_ms=(100, 100))
    job.run(20)

    assert [(r.spec.remedy, r.phase) for r in job.remediations] == [(RECONNECT, "Active")]
    assert (plan_of(job).groups, plan_of(job).odds_percent) == (("pipeline 1",), 75)


@pytest.mark.parametrize(("gaps_ms", "is_probed"), [((), False), ((100, 100), True)])
def test_a_pipelines_link_with_no_slow_path_is_left_to_a_new_plan(gaps_ms, is_probed):
    job = HashedPipeline(slow_connections=0).run(12)
    job.delay(1, 100, gaps_ms)

    assert {r.spec.remedy for r in job.run(12).remediations} == {"ReplanPipeline"}
    assert (job.collectives.probe > SECOND_CHECK) == is_probed


def test_the_odds_are_those_of_connections_hashed_at_random():
    links = [TroubledLink((n, n + 1), f"group {n // 2}", "ring", 24, 6) for n in range(3)]
    odds, dice = odds_by_group(links, connections_a_link=2), random.Random(0)

    def finds_one(connections):
        return any(all(dice.randrange(4) for _ in range(connections)) for _ in range(3))

    successes = sum(finds_one(4) and finds_one(2) for _ in range(4000))
    assert chance_of_success(odds, 3) == pytest.approx(successes / 4000, abs=0.03)
    assert [candidates_needed({"": own}) for own in (1, 0.75, 0.32, 0.01)] == [1, 4, 12, 16]


@pytest.mark.parametrize(
    ("modes", "expected"),
    [
        ({}, "Auto"),
        ({"multipath": "Off"}, "Auto"),
        ({"replanPipeline": "Observe", "reorderRing": "Auto"}, "Observe"),
        ({"reorderRing": "Off"}, "Off"),
        ({"reorderRing": "Approve"}, "Approve"),
        ({"replanPipeline": "Off", "reconnect": "Auto"}, "Auto"),
    ],
)
def test_a_policy_that_does_not_name_it_is_no_bolder_with_it_than_with_its_kin(modes, expected):
    assert policy(**modes).remedies.mode(RECONNECT) is Mode(expected)


def test_such_a_policy_also_lends_it_their_brakes():
    remedies = {
        "replanPipeline": {"cooldown": "10m", "budget": {"actions": 5, "per": "1h"}},
        "reorderRing": {"cooldown": "90s", "budget": {"actions": 24, "per": "1d"}},
    }
    names = "ReorderRing", "Evacuate"
    guards = [{"name": name, "query": "up", "remedies": [name]} for name in names]
    stored = StragglerPolicySpec.model_validate({"remedies": remedies, "guards": guards})
    named = stored.replace(remedies=policy(reconnect="Auto").remedies)

    rules = stored.remedies.of(RECONNECT)
    assert (rules.cooldown, rules.budget.per) == ("10m", "1d")
    assert [guard.name for guard in stored.guards_of(RECONNECT)] == ["ReorderRing"]
    assert named.guards_of(RECONNECT) == []


def test_a_recording_keeps_the_draw():
    step = spoilt().engine.store.steps.dump()[-1]

    (entry,) = entries.read(BytesIO(entries.encode(entries.to_stepped(step))))

    assert step.step.collectives.reconnect.draws
    assert entries.from_stepped(entry).step == step.step


@pytest.mark.parametrize(
    ("sound", "unsound"),
    [('"candidates":4', '"candidates":400'), (":900", ":0"), ('["world"]', "[7]"), (":15", ":1.5")],
)
def test_ranks_refuse_a_request_that_is_out_of_bounds(sound, unsound):
    request = Reconnection(
        number=1, groups=("world",), candidates=4, budget_ms=900, healthy_percent=15
    )
    text = Directive(job_uid="", attempt=1, generation=1, reconnect=request).encode()
    assert Directive.decode(text).reconnect == request

    with pytest.raises(DirectiveError, match="malformed"):
        Directive.decode(text.replace(sound, unsound))
