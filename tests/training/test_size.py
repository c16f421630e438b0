"""No rank's share of a remedy grows with the job. `make bench-size` has the figures."""

import pytest
import torch.distributed as dist

from paceline_torch._c10d import can_choose_gloo_peers
from size import measure, most_gloo_peers
from size_ranks import REBALANCE, RECONNECT, REDUCE, REMEDIES, REORDER
from size_simulation import Calls, Script, simulate

EVERY_CALL = Script(finds_nodes=True, beforehand=Calls(1, 1, 1), at_the_switch=Calls(1, 1, 1))
SERVICE_S = 20e-6


def test_a_ranks_requests_and_bytes_are_the_same_in_a_larger_job():
    small, large = (simulate(EVERY_CALL, ranks, dist.HashStore(), SERVICE_S) for ranks in (8, 128))

    assert max(small.share.requests, large.share.requests) <= 50
    assert large.share.size_bytes < 1.2 * small.share.size_bytes
    assert small.keys_left == large.keys_left == 1


def test_a_directive_holds_the_job_for_far_less_than_a_round_of_background_polls():
    """The clock is simulated. In the background, 512 ranks each ask every 0.256 s."""
    outcome = simulate(Script(), 512, dist.HashStore(), SERVICE_S)

    assert outcome.stall_s < 0.1


@pytest.mark.parametrize(
    ("remedy", "peers"), [(REORDER, 2), (RECONNECT, 2), (REDUCE, 7), (REBALANCE, 17)]
)
def test_a_rank_has_no_more_peers_among_1024_than_among_64(remedy, peers):
    assert most_gloo_peers(remedy, 1024) == most_gloo_peers(remedy, 64) == peers


@pytest.mark.slow
@pytest.mark.skipif(not can_choose_gloo_peers(), reason="this torch connects every pair")
@pytest.mark.parametrize("remedy", REMEDIES)
def test_real_ranks_leave_one_key(remedy):
    row, _ = measure(remedy, 8)

    assert row.keys_left == 1
    if remedy == REORDER:
        assert row.sockets == 3
