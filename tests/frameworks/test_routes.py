"""Each remedy under each real framework. The README's table of remedies rests on these."""

import pytest

from framework_routes import CASES, PROBE_TIME, compare

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=CASES)
def job(request, tmp_path_factory):
    """One run serves all of a framework's tests."""
    return compare(request.param, tmp_path_factory.mktemp(request.param))


def groups_on_own_connections(legs, name):
    return set(legs[name].own_collectives)


def assert_none_refused(job, remediation):
    refusals = (step.directive.refusal for step in job.gang.steps())
    assert [each for each in refusals if each and each.remediation == remediation] == []


def assert_back_on_own_connections(job, remedy):
    leg = f"after {remedy}"
    for stock, routed in zip(job.stock, job.routed, strict=True):
        assert routed[leg].own_collectives == stock[leg].own_collectives
        assert routed[leg].own_collectives


def test_the_probe_measures_each_ranks_links_and_changes_no_bit(job):
    assert_none_refused(job, "probe")
    for rank, records in enumerate(job.gang.records()):
        answer = next(r.collectives for r in records if r.collectives and r.collectives.probe)
        (ring,) = (ring for ring in job.case.rings if rank in ring)
        place = ring.index(rank)
        neighbours = {ring[place - 1], ring[(place + 1) % len(ring)]}
        assert answer.probe == PROBE_TIME
        assert neighbours <= {link.peer for link in answer.links if link.mbps > 0}
    assert job.largest_difference("probe") == 0


def test_reconnect_moves_everything_and_changes_no_bit(job):
    assert_none_refused(job, "Reconnect")
    for legs in job.routed:
        assert groups_on_own_connections(legs, "Reconnect") == set()
    assert_back_on_own_connections(job, "Reconnect")
    assert job.largest_difference("after Reconnect") == 0


def test_reorder_ring_moves_every_collective_of_the_rings(job):
    assert_none_refused(job, "ReorderRing")
    rings = set(job.case.rings)
    for stock, routed in zip(job.stock, job.routed, strict=True):
        stock_groups = groups_on_own_connections(stock, "ReorderRing")
        assert stock_groups & rings
        assert groups_on_own_connections(routed, "ReorderRing") == stock_groups - rings
    assert_back_on_own_connections(job, "ReorderRing")
    assert job.largest_difference("after ReorderRing") <= job.case.tolerance


def test_multipath_moves_all_but_a_pipelines_transfers(job):
    assert_none_refused(job, "Multipath")
    for legs in job.routed:
        assert groups_on_own_connections(legs, "Multipath") <= set(job.case.pipelines)
    assert_back_on_own_connections(job, "Multipath")
    assert job.largest_difference("after Multipath") <= job.case.tolerance
