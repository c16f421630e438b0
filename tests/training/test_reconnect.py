"""Draws of fresh connections, with real ranks on gloo."""

import os
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from drawing import (
    COLLIDING_MS,
    QUICK_MS,
    SLOW_MS,
    Paths,
    asking,
    build,
    check_bits_through_a_draw,
    follow,
    last_draws,
    router,
    sent_on_own_connections,
)
from paceline.wire.directive import ProbeRequest
from paceline_lab.host import wait_until
from paceline_torch._plugins.routes import draw, reconnect
from paceline_torch._plugins.routes.reconnect_network import connections_a_link, is_on_infiniband
from paceline_torch._plugins.routes.sample import Sample
from ranks import Gang


def resources():
    """How many threads and descriptors the process has."""
    counts = (len(list(Path("/proc/self", folder).iterdir())) for folder in ("task", "fd"))
    return tuple(counts)


def watch_resources():
    before = resources()
    dist.barrier()

    def are_freed():
        return all(now <= then for now, then in zip(resources(), before, strict=True))

    return lambda: wait_until("the connections are freed", are_freed, period_s=0.05)


@pytest.mark.parametrize("kind", ["ddp", "fsdp", "Schedule1F1B"])
def test_the_bits_are_the_stock_jobs_and_nothing_is_left(gang, tmp_path_factory, kind):
    stock = Gang(tmp_path_factory.mktemp("stock"))

    check_bits_through_a_draw(gang, stock, kind, "cpu", watch_resources)

    records = [step.collectives.reconnect for step in gang.steps() if step.collectives]
    assert {record.number for record in records} == {0, 1, 2}
    assert all(beat.waits for beat in gang.heartbeats(0)[3:] if beat.step_ms)


def test_a_group_switches_only_to_a_clear_winner_and_draws_once_for_a_request(gang):
    def work(rank):
        training = build("ddp")
        paths, seen = Paths(SLOW_MS, *[0.8 * SLOW_MS] * 2, COLLIDING_MS, QUICK_MS, SLOW_MS), []

        def note():
            (last,) = last_draws()
            seen.append((last.candidates_ms, last.cut_short, not sent_on_own_connections(training)))

        follow(training, asking(1, candidates=2))
        note()
        follow(training, asking(2, number=2, budget_ms=1))
        note()
        follow(training, asking(3, number=2, beside={"probe": ProbeRequest(time=1)}))
        note()

        # The present connections have had a bad moment, which is over when they are timed again.
        (home,) = router().switchboard.homes.values()
        paths.times_ms[home.connections.process_group] = SLOW_MS
        start = draw.Connections.start

        def start_as_it_ends(connections):
            paths.times_ms[home.connections.process_group] = QUICK_MS
            start(connections)

        draw.Connections.start = start_as_it_ends
        follow(training, asking(4, number=3))
        note()
        return seen, list(router().switchboard.homes.values()) == [home]

    for seen, has_stayed in gang.run(work, ranks=2):
        assert seen == [
            ((0.8 * SLOW_MS,) * 2, "", False),
            ((COLLIDING_MS,), "its time was up", True),
            ((COLLIDING_MS,), "its time was up", True),
            ((QUICK_MS,), "", True),
        ]
        assert has_stayed


def test_another_route_lies_on_the_fresh_connections_and_leaves_the_group_there(gang):
    def work(rank):
        training = build("ddp")
        Paths(SLOW_MS, QUICK_MS)
        follow(training, asking(1))
        on_own = []
        routes = {"probe": ProbeRequest(time=1, buckets=True)}, {"multipath": True}, {}
        for generation, route in enumerate(routes, 2):
            follow(training, asking(generation, beside=route))
            on_own.append((sent_on_own_connections(training), len(training.routes)))
        return training.worst_error, on_own

    for error, on_own in gang.run(work, ranks=2):
        assert error < 1e-12
        assert on_own == [(0, 1), (0, 1), (0, 0)]


def test_a_deterministic_job_draws_in_each_of_its_groups_on_the_real_clock(gang):
    def work(rank):
        torch.use_deterministic_algorithms(True)
        training = build("hsdp")
        follow(training, asking(1, candidates=1))
        return training.worst_error

    assert max(gang.run(work, ranks=4)) < 1e-12

    route = gang.steps()[-1].collectives
    assert route.keeps_bits
    of_the_mesh = [each for each in route.reconnect.draws if each.group != "world"]
    assert [len(each.candidates_ms) for each in of_the_mesh] == [1] * 4
    assert all(each.present_ms > 0 for each in of_the_mesh)


@pytest.mark.parametrize("where", ["connecting", "timing"])
def test_a_candidate_that_fails_on_one_rank_leaves_the_earlier_winner(gang, where):
    def work(rank):
        training = build("ddp")
        paths = Paths(SLOW_MS, COLLIDING_MS, QUICK_MS)
        owner, name = (draw, "Connections") if where == "connecting" else (Sample, "send")
        original, made = getattr(owner, name), []

        def failing(*args, **kwargs):
            if where == "timing":
                is_second = args[1] not in paths.times_ms and len(paths.times_ms) == 2
            else:
                is_second = bool(made)
                made.append(True)
            if rank == 1 and is_second:
                raise RuntimeError("no route to host")
            return original(*args, **kwargs)

        setattr(owner, name, failing)
        follow(training, asking(1))
        on_own = sent_on_own_connections(training)
        follow(training, asking(2, number=2))
        return training.worst_error, on_own, sent_on_own_connections(training)

    for error, *on_own in gang.run(work, ranks=2):
        assert (error < 1e-12, on_own) == (True, [0, 0])

    last = gang.steps()[-1]
    (only,) = last.collectives.reconnect.draws
    assert (only.candidates_ms, only.has_switched) == ((COLLIDING_MS,), True)
    assert "no route to host" in last.collectives.reconnect.obstacle
    assert "no route to host" in last.directive.refusal.reason


def test_no_sample_is_sent_where_it_could_meet_the_jobs_own_traffic(gang):
    def work(rank):
        training = build("ddp")
        Sample.send = None
        value = torch.tensor([float(rank)])
        arrival = dist.irecv(value, 1) if rank == 0 else None
        follow(training, asking(1))
        reasons = [last_draws()[0].cut_short]
        arrival.wait() if arrival else dist.send(value, 0)

        helper = threading.Thread(target=dist.barrier)
        helper.start()
        helper.join()
        follow(training, asking(2, number=2))
        return float(value), [*reasons, last_draws()[0].cut_short]

    for value, (open_receive, other_thread) in gang.run(work, ranks=2):
        assert value == 1
        assert "do not pair up" in open_receive
        assert "another of the job's threads" in other_thread


def test_a_moved_receive_waits_as_long_as_the_jobs_own_would(gang):
    """gloo gives a receive the time-out with which its group has connected."""

    def work(rank):
        training, timeouts_s = build("Schedule1F1B"), []
        Paths(SLOW_MS, QUICK_MS)
        connect = dist.ProcessGroupGloo.__init__

        def noting(backend, store, position, ranks, options):
            timeouts_s.append(options._timeout.total_seconds())
            connect(backend, store, position, ranks, options)

        dist.ProcessGroupGloo.__init__ = noting
        follow(training, asking(1))
        return timeouts_s

    assert gang.run(work, ranks=2) == [[gang.timeout_s]] * 2


def test_a_rank_that_cannot_allocate_the_sample_leaves_none_waiting(gang):
    def work(rank):
        training = build("ddp")
        if rank == 1:
            Sample.__init__ = lambda *_: torch.empty(2**60)
        follow(training, asking(1))
        return training.worst_error, last_draws()[0]

    for error, found in gang.run(work, ranks=2):
        assert error < 1e-12
        assert ("allocate" in found.cut_short, found.candidates_ms) == (True, ())


def test_a_job_on_infiniband_says_so_and_refuses_a_draw(gang):
    def work(rank):
        reconnect.is_on_infiniband = lambda backend: rank == 1
        follow(build("ddp"), asking(1))

    gang.run(work, ranks=2)

    last = gang.steps()[-1]
    assert "InfiniBand" in last.collectives.reconnect.obstacle
    assert "InfiniBand" in last.directive.refusal.reason


@pytest.mark.parametrize(
    ("backend", "settings", "expected"),
    [
        ("nccl", {}, True),
        ("nccl", {"NCCL_IB_HCA": "mlx5_1"}, True),
        ("nccl", {"NCCL_IB_HCA": "=mlx5_1"}, False),
        ("nccl", {"NCCL_IB_HCA": "^mlx5_10:1"}, False),
        ("nccl", {"NCCL_IB_DISABLE": "1"}, False),
        ("gloo", {}, False),
        ("gloo", {"type": "32"}, True),
    ],
)
def test_infiniband_is_told_by_the_ports_that_the_job_may_use(
    tmp_path, monkeypatch, backend, settings, expected
):
    files = {"dev/infiniband/uverbs0": "", "sys/class/net/lo/type": settings.get("type", "1")}
    ports = [
        ("mlx5_1", "Ethernet", "4: ACTIVE"),
        ("mlx5_10", "InfiniBand", "4: ACTIVE"),
        ("mlx5_2", "InfiniBand", "1: DOWN"),
    ]
    for device, link_layer, state in ports:
        port = f"sys/class/infiniband/{device}/ports/1"
        files |= {f"{port}/link_layer": link_layer, f"{port}/state": state}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(os, "environ", {"GLOO_SOCKET_IFNAME": "lo"} | settings)

    assert is_on_infiniband(backend, tmp_path) == expected


def test_each_of_nccls_queue_pairs_counts_as_a_connection(monkeypatch):
    monkeypatch.setenv("NCCL_IB_QPS_PER_CONNECTION", "4")

    assert (connections_a_link("nccl"), connections_a_link("gloo")) == (8, 1)
