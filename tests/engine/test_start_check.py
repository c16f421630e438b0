"""The check of the links at a job's start: what it finds, and whom it must never name."""

import random
from itertools import product

import pytest

from paceline.api.policy import RemedyName
from paceline.detect.start_check import FIRST_CHECK, SECOND_CHECK
from paceline.telemetry.probes import compare_links
from paceline.wire.directive import INSTRUCTIONS
from paceline.wire.links import Link
from simulation import DataParallelJob, PipelineJob
from simulation.data_parallel import MIB

RING = RemedyName.REORDER_RING
PAIR = {"slow_links": {frozenset((1, 2)): 20}}
NODE = {"slow_links": {frozenset((1, peer)): 20 for peer in (0, 2, 3)}}


def places(job):
    return [(finding.extent, finding.nodes) for finding in job.status.findings]


def probes(job):
    return [directive.probe.time for directive in job.followed if directive.probe]


def assert_never_named(job):
    assert (job.status.findings, job.status.past_findings, job.remediations) == ((), (), [])
    assert not job.status.baseline.estimated


def healthy_step_ms(**settings):
    return DataParallelJob(**settings).run(1).step_ms


@pytest.mark.parametrize("spines", [1, 4])
def test_a_pair_that_is_slow_from_the_start_is_named_priced_and_repaired(spines):
    job = DataParallelJob(spines=spines, **PAIR)
    job.run_until(lambda: job.remediations)
    (finding,), lost_ms = job.status.findings, job.step_ms - healthy_step_ms()

    assert places(job) == [("Link", ("node-1", "node-2"))]
    assert f"{20 * spines} Mbit/s on this link, against {200 * spines} Mbit/s" in finding.evidence
    assert finding.cost_ms == pytest.approx(lost_ms, rel=0.05)
    assert (job.status.health, job.status.baseline.estimated) == ("Degraded", True)

    job.run(30)
    assert job.endings == [(RING, "Active", "Verified")]
    assert job.remediations[0].status.applied_at_step <= 6
    assert (job.status.health, len(job.status.findings)) == ("Mitigated", 1)
    assert job.status.baseline.step_ms == pytest.approx(healthy_step_ms(), abs=0.01)
    assert not job.status.baseline.estimated

    job.recover()
    job.run_for(45)
    assert job.endings == [(RING, "Withdrawn", "CauseGone")]
    assert (job.status.health, len(job.status.past_findings)) == ("Healthy", 1)


def test_a_baseline_that_was_learned_under_the_fault_is_learned_again():
    job = DataParallelJob(ignores_directives=True, **PAIR).run(20)
    assert (job.status.health, job.status.baseline.step_ms) == ("Healthy", round(job.step_ms, 3))

    job.set(ignores_directives=False).run(15)

    assert job.endings == [(RING, "Active", "Verified")]
    assert job.status.baseline.step_ms == pytest.approx(healthy_step_ms(), abs=0.01)


def test_a_slow_nic_stays_a_finding_until_it_is_mended_and_the_estimate_then_gives_way():
    settings = {"latency_ms": 300}  # which the estimate takes for a part of the fault
    job = DataParallelJob(**settings, **NODE).run(40)
    job.restart_operator()
    job.run(170)
    assert (places(job), job.status.health) == ([("Node", ("node-1",))], "Degraded")
    assert job.status.baseline.step_ms < 0.7 * healthy_step_ms(**settings)

    job.recover()
    job.run(20)

    assert (job.status.health, len(job.status.past_findings)) == ("Healthy", 1)
    assert job.status.baseline.step_ms == pytest.approx(healthy_step_ms(**settings), abs=0.01)


def test_a_link_that_is_only_somewhat_slow_is_named_once_a_second_probe_agrees():
    job = DataParallelJob(slow_links={frozenset((1, 2)): 65})
    job.run_until(lambda: job.remediations)
    assert probes(job) == [FIRST_CHECK, SECOND_CHECK]

    assert job.run(8).remediations[0].status.applied_at_step <= 12


def test_a_link_of_nccls_trees_is_found_and_avoided():
    job = DataParallelJob(8, backend="nccl", slow_links={frozenset((2, 4)): 10}).run(14)

    assert places(job) == [("Link", ("node-2", "node-4"))]
    assert job.endings == [(RING, "Active", "Verified")]
    assert job.step_ms == healthy_step_ms(ranks=8)


@pytest.mark.parametrize("cannot_replan", ["", "a stock schedule"])
def test_a_pipelines_data_parallel_group_is_repaired_from_the_start(cannot_replan):
    def job_with(slow_links):
        job = PipelineJob(replicas=4)
        job.gradient_bytes, job.slow_links, job.cannot_replan = 16 * MIB, slow_links, cannot_replan
        return job

    job = job_with({frozenset((6, 10)): 100}).run(24)

    (remediation,) = job.remediations
    assert places(job) == [("Link", ("node-6", "node-10"))]
    assert (remediation.phase, remediation.spec.proposal.route.groups) == ("Active", ("stage 2",))
    assert remediation.status.applied_at_step <= 6
    assert job.status.baseline.step_ms == pytest.approx(job_with({}).run(1).step_ms, abs=0.01)


class OnFourSpines(DataParallelJob):
    """One spine has a tenth of its rate. A probe finds it, wherever the job's connections lie."""

    def __init__(self, **settings):
        super().__init__(spines=4, **settings)

    def _link(self, *ends):
        counts = {"connections": 24, "slow_connections": 6, "slow_mbps": 20}
        return super()._link(*ends)._replace(mbps=620, is_troubled=True, **counts)


def test_a_job_whose_connection_starts_on_a_slow_path_is_repaired_and_no_host_is_named():
    job = OnFourSpines(slow_path_mbps=20).run(20)

    assert places(job) == [("Paths", ())]
    assert job.endings == [(RemedyName.MULTIPATH, "Active", "Verified")]
    assert job.remediations[0].status.applied_at_step <= 12
    assert job.status.baseline.step_ms == pytest.approx(healthy_step_ms(), rel=0.05)


class Misread(DataParallelJob):
    """Its first probes read one link at a fraction of its rate."""

    def __init__(self, share, probes=1, **settings):
        super().__init__(**settings)
        self._share, self._misread_probes = share, probes

    def _link(self, rank, other_node, use):
        link = super()._link(rank, other_node, use)
        is_misread = {rank, link.peer} == {1, 2} and self.link_probes <= self._misread_probes
        return link._replace(mbps=link.mbps * self._share) if is_misread else link


class Overlapping(DataParallelJob):
    """A GPU's job, whose collectives run beside its computing and end in time."""

    def _run_step(self):
        measured = super()._run_step()
        wait_ms = self.step_ms - self.compute_ms
        self.step_ms = self.compute_ms
        return [rank_step._replace(hidden_ms=wait_ms) for rank_step in measured]


class Starved(DataParallelJob):
    """Its ranks wait for a CPU, so that transfers are slow, and the probe does not notice why."""

    def _run_step(self):
        return [each._replace(cpu_wait_ms=self.step_ms / 2) for each in super()._run_step()]


def racks(*sizes):
    rack_of = [rack for rack, size in enumerate(sizes) for _ in range(size)]
    pairs = product(range(len(rack_of)), repeat=2)
    return {frozenset((a, b)): 40 for a, b in pairs if rack_of[a] != rack_of[b]}


INNOCENT = {
    "a rank is short of CPU in the probe": lambda: DataParallelJob(short_of_cpu=2),
    "ranks are short of CPU throughout": lambda: Starved(**NODE),
    "the link carries little": lambda: DataParallelJob(bucket_bytes=(2**12,), **PAIR),
    "computing hides the link": lambda: Overlapping(compute_ms=3000, **PAIR),
    "the job misses the slow path": OnFourSpines,
    "all links are slow": lambda: DataParallelJob(link_mbps=20),
    "two racks": lambda: DataParallelJob(8, slow_links=racks(4, 4)),
    "uneven racks": lambda: DataParallelJob(8, backend="nccl", slow_links=racks(6, 2)),
    "one probe misreads a link": lambda: Misread(0.3, spines=4),
    "the job is quicker than the misread link": lambda: Misread(0.1, probes=9),
}


@pytest.mark.parametrize("case", INNOCENT)
def test_no_host_is_named_where(case):
    job = INNOCENT[case]().run(30)

    assert_never_named(job)
    assert probes(job) in ([FIRST_CHECK], [FIRST_CHECK, SECOND_CHECK])


def test_a_finding_that_the_next_probe_disproves_ends_and_leaves_a_true_baseline():
    job = Misread(0.2, spines=5, ranks=3).run(30)

    assert (job.status.health, job.status.findings, len(job.status.past_findings)) == (
        "Healthy",
        (),
        1,
    )
    assert job.status.baseline.step_ms == pytest.approx(job.step_ms, abs=0.01)


def ring(group, ranks, mbps, **fields):
    pairs = zip(ranks, [*ranks[1:], ranks[0]], strict=True)
    return [
        (a, Link(b, len(ranks), MIB, mbps, mbps, True, False, group, **fields)) for a, b in pairs
    ]


@pytest.mark.parametrize(
    "other",
    [
        ring("b", [4, 5, 6, 7], 1000, backend="nccl", rails=8),
        ring("b", [0, 4], 1000, backend="gloo"),
        ring("b", [0, 4], 1000, backend="nccl", rails=1),
    ],
    ids=["another fabric", "another backend", "fewer NICs"],
)
def test_a_group_is_not_held_against_one_on(other):
    quick = ring("a", [0, 1, 2, 3], 8000, backend="nccl", rails=8)
    assert compare_links(FIRST_CHECK, quick + other, node_of={}).slow_links == ()


def test_a_lone_link_is_slow_beside_its_like_but_does_not_stand_out():
    links = ring("a", [0, 1], 8000) + ring("b", [2, 3], 1000)
    (slow,) = compare_links(FIRST_CHECK, links, node_of={}).slow_links
    assert (slow.group, slow.stands_out) == ("b", False)


def test_two_pods_on_one_machine_do_not_make_a_third_look_slow():
    first, *others = ring("world", [0, 1, 2], 1000)
    links = [(0, first[1]._replace(mbps=20_000)), *others]

    assert compare_links(FIRST_CHECK, links, node_of={}).slow_links
    assert not compare_links(FIRST_CHECK, links, node_of={0: "a", 1: "a", 2: "b"}).slow_links


def with_slow_paths(reading, slow_connections):
    rank, link = reading
    counts = {"connections": 24, "slow_connections": slow_connections}
    return rank, link._replace(is_troubled=slow_connections > 1, **counts)


def with_one_slow_link(links):
    (rank, link), *others = links
    return [with_slow_paths((rank, link._replace(mbps=link.mbps / 5)), 0), *others]


@pytest.mark.parametrize(("slow_connections", "is_named"), [(0, True), (6, True), (18, False)])
def test_a_link_is_not_named_if_all_its_connections_may_have_drawn_slow_paths(
    slow_connections, is_named
):
    links = [with_slow_paths(each, slow_connections) for each in ring("world", range(4), 250)]

    probe = compare_links(FIRST_CHECK, with_one_slow_link(links), node_of={})

    assert [link.ranks for link in probe.slow_links] == [(0, 1)] * is_named


@pytest.mark.parametrize(("troubled", "is_named"), [(1, False), (3, True)], ids=["near", "far"])
def test_on_nccl_a_link_is_not_named_if_one_of_its_ends_has_a_slow_path(troubled, is_named):
    links = ring("world", range(6), 400_000, backend="nccl")
    links[troubled] = with_slow_paths(links[troubled], 6)

    probe = compare_links(FIRST_CHECK, with_one_slow_link(links), node_of={})

    assert [link.ranks for link in probe.slow_links] == [(0, 1)] * is_named


class Noisy(DataParallelJob):
    """A healthy job of any shape, with warm-up, jitter, uneven hashes and hiccups in its probe."""

    def __init__(self, seed):
        self._dice = dice = random.Random(seed)
        super().__init__(dice.choice([3, 4, 5, 8]), backend=dice.choice(["gloo", "nccl"]))
        self.spines, self.latency_ms = dice.choice([1, 2, 4]), dice.uniform(0, 20)
        self.compute_ms = dice.choice([50, 300, 2000])

    def _run_step(self):
        warm_up = {0: 5, 1: 1.5}.get(self.step, 1)
        self.slowness = {n: warm_up * self._dice.gauss(1, 0.01) for n in range(self.world_size)}
        self.link_mbps = 200 * self._dice.gauss(1, 0.02)
        return super()._run_step()

    def _link(self, rank, other_node, use):
        link, dice = super()._link(rank, other_node, use), self._dice
        link = link._replace(mbps=link.mbps * dice.lognormvariate(0, 0.15))
        if dice.random() < 0.1:  # the rank loses its CPU
            return link._replace(mbps=link.mbps * dice.uniform(0.01, 0.6), is_limited=False)
        if dice.random() < 0.02:  # another job's burst shares the link
            return link._replace(mbps=link.mbps * dice.uniform(0.3, 0.7))
        return link


def test_fifty_healthy_starts_raise_no_finding():
    for seed in range(50):
        job = Noisy(seed).run(12)
        assert probes(job)[0] == FIRST_CHECK
        assert_never_named(job)


def test_a_refused_check_is_not_repeated_and_holds_up_no_remedy():
    job = PipelineJob(replicas=2)
    job.refuses_probes = True
    job.run(14).delay(2, 60)
    job.run(16).recover()
    job.run(30)

    assert job.phases == ["Withdrawn"]
    assert job.order == job.own_order


def test_ranks_that_would_count_the_pause_as_a_step_are_not_checked():
    assert DataParallelJob(capabilities=INSTRUCTIONS).run(14).published == ""
