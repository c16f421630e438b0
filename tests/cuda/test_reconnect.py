"""Draws of fresh communicators."""

import os

import pytest

from drawing import (
    SLOW_MS,
    Paths,
    asking,
    build,
    check_bits_through_a_draw,
    follow,
    sent_on_own_connections,
)

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(300)]


@pytest.mark.parametrize(
    ("kind", "is_bound"),
    [("ddp", True), ("fsdp", False), ("Schedule1F1B", True), ("Schedule1F1B", False)],
)
def test_the_numbers_are_the_stock_jobs_to_the_bit(on_gpu, tmp_path_factory, kind, is_bound):
    """Without `device_id=`, each pair of a pipeline has a communicator for its single transfers."""
    if not is_bound:
        on_gpu.device_id = None
    stock = type(on_gpu)(tmp_path_factory.mktemp("stock"))
    stock.enter, stock.backend, stock.device_id = on_gpu.enter, "nccl", on_gpu.device_id

    check_bits_through_a_draw(on_gpu, stock, kind, "cuda")


def test_training_goes_on_when_one_rank_cannot_start_a_candidate(on_gpu, emulated):
    if not emulated:
        pytest.skip("only the emulated NCCL fails on request")

    def work(rank):
        training = build("ddp", "cuda")
        Paths(SLOW_MS)
        if rank == 1:
            os.environ["EMULATED_NCCL_INIT_FAILS"] = "1"
        follow(training, asking(1))
        return training.worst_error, sent_on_own_connections(training)

    for error, on_own in on_gpu.run(work, ranks=3):
        assert error < 1e-12
        assert on_own

    for records in on_gpu.records():
        assert "could not start another communicator" in records[-1].collectives.reconnect.obstacle
