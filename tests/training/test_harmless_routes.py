"""What a job may do in stock, it may do while its collectives take another route."""

import gc
import mmap
import resource
import signal
import socket
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.distributed_c10d import _set_pg_timeout
from torch.nn.parallel import DistributedDataParallel

from aggregators import Processes, to_aggregators
from paceline.wire.directive import Directive, ProbeRequest
from paceline_lab.host import wait_until
from paceline_torch import _c10d, observe
from paceline_torch._measure.groups import group_for
from paceline_torch._plugins.routes import futures
from paceline_torch._plugins.routes.calls import Call
from paceline_torch._plugins.routes.router import Router
from paceline_torch._transport.ring import Ring
from ranks import STEPS_TO_AGREE, directive, publish
from rerouting import Training, as_nodes, routes_in_force
from simulation import DataParallelJob

RANKS, WIDTH = 4, 32


@pytest.fixture(params=["ring", "multipath", "aggregator"])
def route(request, tmp_path):
    """A directive for each kind of route."""
    with closing(Processes(tmp_path)) as aggregators:
        if request.param == "aggregator":
            yield to_aggregators(1, [aggregators.start()], seats=RANKS)
        elif request.param == "multipath":
            yield directive(1, None, multipath=True)
        else:
            yield directive(1, None, avoided_links=[(1, 2)])


class Heads(nn.ModuleList):
    def forward(self, inputs, used):
        return sum(self[number](inputs) for number in used)


class Replica:
    """A rank of a DDP job, and a node of its own. Its weights never move."""

    def __init__(self, **options):
        as_nodes(dist.get_rank())
        torch.manual_seed(0)
        heads = Heads(nn.Linear(WIDTH, WIDTH) for _ in range(2))
        self.model = DistributedDataParallel(heads, **options)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0)
        data = torch.Generator().manual_seed(dist.get_rank())
        self._inputs = torch.randn(4, WIDTH, generator=data)
        observe(self.optimizer)
        self.run(3)
        self.stock_gradients = self.step()

    def step(self, used=(0, 1)):
        """Returns the gradients."""
        self.optimizer.zero_grad()
        self.model(self._inputs, used).square().mean().backward()
        self.optimizer.step()
        weights = self.model.parameters()
        return torch.cat([weight.grad.flatten() for weight in weights if weight.grad is not None])

    def run(self, steps):
        for _ in range(steps):
            self.step()

    def follow(self, text):
        publish(text)
        self.run(STEPS_TO_AGREE + 2)
        return self

    def is_rerouted(self):
        """Whether a step's gradients, which fill one bucket, bypass the job's own group."""
        count = self.model.process_group._get_sequence_number_for_group
        before = count()
        self.step()
        # DDP's map of the weights in use is one more all-reduce, which may go either way.
        return count() - before <= int(self.model.find_unused_parameters)


def test_ranks_that_have_joined_shadow_the_search_for_unused_weights(gang, route):
    gang.timeout_s = 30

    def uneven_epoch(replica):
        rank = dist.get_rank()
        with replica.model.join():
            return [replica.step(used=[(rank + step) % 2]) for step in range(1 + rank)]

    def work(_):
        replica = Replica(find_unused_parameters=True)
        assert replica.follow(route).is_rerouted()
        assert routes_in_force()
        rerouted = uneven_epoch(replica)
        torch.testing.assert_close(rerouted, uneven_epoch(Replica(find_unused_parameters=True)))

    gang.run(work, RANKS)


@pytest.mark.parametrize("route", ["ring", "multipath"], indirect=True)
def test_a_sharded_model_is_evaluated_in_inference_mode(gang, route):
    def work(rank):
        as_nodes(rank)
        training = Training("fsdp")
        training.follow(route)
        inputs = torch.ones(2, 37, dtype=torch.float64)
        with torch.inference_mode():
            torch.testing.assert_close(training.model(inputs), training._whole(inputs))

    gang.run(work, RANKS)

    assert gang.steps()[-1].collectives.is_rerouted


def test_an_error_on_a_route_keeps_its_own_message(gang):
    def broken(*_):
        raise MemoryError("the true cause")

    def work(rank):
        as_nodes(rank)
        training = Training("fsdp")
        training.follow(directive(1, None, multipath=True))
        Ring.gather = broken
        with pytest.raises(RuntimeError, match="the true cause"):
            training.run(1)

    gang.run(work, ranks=2)


def test_a_route_waits_as_long_as_the_jobs_group_now_would(gang, route):
    """The route is made under a long time-out, which the job then shortens."""
    gang.meet_at_the_end = False

    def work(rank):
        replica = Replica().follow(route)
        assert replica.is_rerouted()
        dist.barrier()
        _set_pg_timeout(timedelta(seconds=1))
        if rank:
            wait_until("rank 0 gives up", (gang.folder / "failed").exists, period_s=0.05)
            return
        with pytest.raises(RuntimeError, match=r"for 1 s|1000ms"):
            replica.step()
        (gang.folder / "failed").touch()

    gang.run(work, RANKS)


def test_a_probe_leaves_no_memory_to_the_garbage_collector(gang, monkeypatch):
    def work(_):
        fillers, allocate = [], mmap.mmap

        def noting(*arguments):
            fillers.append(weakref.ref(filler := allocate(*arguments)))
            return filler

        replica = Replica()
        gc.disable()
        monkeypatch.setattr(mmap, "mmap", noting)
        replica.follow(directive(1, None, probe=ProbeRequest(time=1, links=True)))
        assert [filler() for filler in fillers] == [None]

    gang.run(work, ranks=2)


def leave_descriptors(spare):
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    in_use = len(list(Path("/proc/self/fd").iterdir()))
    resource.setrlimit(resource.RLIMIT_NOFILE, (in_use + spare, hard))


def test_a_rank_that_is_short_of_descriptors_declines(gang, route):
    def work(rank):
        replica = Replica()
        if rank == 2:
            leave_descriptors(30)
        return replica.follow(route).is_rerouted()

    assert not any(gang.run(work, RANKS))
    assert "file descriptors" in gang.steps()[-1].directive.refusal.reason


@pytest.mark.parametrize("route", ["ring"], indirect=True)
def test_where_gloo_connects_all_pairs_a_large_group_is_declined(gang, route, monkeypatch):
    monkeypatch.setattr(_c10d, "can_choose_gloo_peers", lambda: False)
    monkeypatch.setattr(_c10d, "MOST_GLOO_RANKS", RANKS - 1)

    assert not any(gang.run(lambda _: Replica().follow(route).is_rerouted(), RANKS))
    assert "a gloo group of 4 ranks" in gang.steps()[-1].directive.refusal.reason


def test_a_new_group_waits_for_its_members_without_holding_the_jobs_store(gang):
    def work(rank):
        ports = [None]
        if rank == 0:
            store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
            ports = [store.port]
        dist.broadcast_object_list(ports)
        if rank == 1:
            store = dist.TCPStore("127.0.0.1", ports[0])
            store.wait(["the job goes on"])

        keys = store.num_keys()
        with ThreadPoolExecutor() as threads:
            made = threads.submit(_c10d.new_gloo_group, store, [0, 1], timedelta(minutes=1))
            if rank == 0:
                wait_until("it has begun to wait", lambda: store.num_keys() > keys, period_s=0.2)
                time.sleep(0.2)
                store.set("the job goes on", "")
            made.result().barrier().wait()
        dist.barrier()

    gang.run(work, ranks=2)


def test_a_built_in_hook_that_is_registered_under_a_route_outlives_it(gang, route):
    def compress(replica):
        replica.model._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
        return replica.step()

    def work(_):
        replica = Replica().follow(route)
        assert replica.is_rerouted()
        compressed = compress(replica)
        torch.testing.assert_close(compressed, replica.stock_gradients, rtol=0, atol=1e-3)
        assert torch.equal(compressed, compressed.half().float())
        replica.follow(directive(2, None))
        gc.collect()
        assert torch.equal(replica.step(), compress(Replica()))

    gang.run(work, RANKS)

    assert not gang.steps()[-1].collectives.is_reducible


def test_so_does_one_on_a_model_whose_weights_are_float16(gang, route):
    def work(rank):
        as_nodes(rank)
        model = DistributedDataParallel(nn.Linear(WIDTH, 1, bias=False).half())
        optimizer = torch.optim.SGD(model.parameters(), lr=0)
        observe(optimizer)
        publish(route)
        for step in range(STEPS_TO_AGREE + 3):
            if step == STEPS_TO_AGREE + 1:
                model._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
            optimizer.zero_grad()
            model(torch.full((WIDTH,), float(rank)).half()).sum().backward()
            optimizer.step()
        return set(model.module.weight.grad.flatten().tolist())

    assert gang.run(work, RANKS) == [{1.5}] * RANKS
    assert gang.steps()[STEPS_TO_AGREE - 1].directive.instructions
    assert "Paceline is moving the collectives" in gang.log(0)


def test_an_optimizer_that_steps_in_a_communication_hook_is_counted_and_blocks_nothing(gang):
    """Such a hook runs while DDP's reducer holds its lock, on one of gloo's threads."""

    def work(rank):
        as_nodes(rank)
        observe()
        for _ in range(2):
            model = DistributedDataParallel(nn.Linear(WIDTH, 1))

            def hook(optimizer, bucket):
                def update(summed):
                    optimizer.step()
                    return summed.value()[0]

                return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(update)

            model.register_comm_hook(torch.optim.SGD(model.parameters(), lr=0), hook)
            for _ in range(4):
                model(torch.ones(WIDTH)).sum().backward()

    gang.run(work, ranks=2)

    assert gang.heartbeats(0)[-1].steps_done >= 7
    assert gang.log(0) == ""


def test_a_job_is_not_rerouted_if_any_rank_asks_for_deterministic_algorithms(gang, route):
    def work(rank):
        torch.use_deterministic_algorithms(rank == 2)
        replica = Replica().follow(route)
        assert torch.equal(replica.step(), replica.stock_gradients)

    gang.run(work, RANKS)

    last = gang.steps()[-1]
    assert last.collectives.keeps_bits
    assert "deterministic" in last.directive.refusal.reason


def test_a_job_has_its_own_bits_from_the_moment_that_it_asks_for_them(gang, route):
    def work(_):
        replica = Replica().follow(route)
        assert not torch.equal(replica.step(), replica.stock_gradients)
        torch.use_deterministic_algorithms(True)
        for _ in range(3):
            assert torch.equal(replica.step(), replica.stock_gradients)

    gang.run(work, RANKS)

    last = gang.steps()[-1].collectives
    assert last.keeps_bits
    assert not last.is_rerouted


def test_a_rank_that_alone_turns_deterministic_keeps_to_the_route_and_says_so(
    gang, route, monkeypatch
):
    monkeypatch.setattr("paceline_torch._plugins.routes.determinism.PATIENCE_S", 0.05)

    def work(rank):
        replica = Replica().follow(route)
        torch.use_deterministic_algorithms(rank == 1)
        assert all(replica.is_rerouted() for _ in range(5))
        replica.follow(directive(2, None))
        assert torch.equal(replica.step(), replica.stock_gradients)

    gang.run(work, RANKS)

    assert gang.steps()[-1].collectives.keeps_bits


def test_the_operator_withdraws_a_route_when_the_job_reports_an_obstacle():
    job = DataParallelJob().run(14).set(slow_path_mbps=20)
    assert job.run(14).route.multipath

    job.route = replace(job.route, obstacle="a communicator has not started")
    job.run(3)

    assert job.endings == [("Multipath", "Withdrawn", "Unfit")]
    assert not job.route.multipath


def resources():
    """The process's threads, also those that C++ has started, and its descriptors."""
    return tuple(len(list(Path("/proc/self", kind).iterdir())) for kind in ("task", "fd"))


def the_router():
    (router,) = (each for each in gc.get_objects() if type(each) is Router)
    return router


def begin_like_ddp(bucket):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Call, "is_from_ddps_reducer", True)
        dist.all_reduce(bucket, async_op=True)


def test_closing_lets_go_of_everything_at_once_also_in_mid_collective(gang, route):
    def work(rank):
        replica = Replica()
        router, before = the_router(), resources()
        dist.barrier()
        assert replica.follow(route).is_rerouted()
        gc.disable()
        detour = weakref.ref(*router.switchboard.detours.values())
        dist.barrier()
        if rank == 0:  # no peer joins in
            begin_like_ddp(torch.ones(2 * WIDTH * (WIDTH + 1)))
            router.close()
        dist.barrier()
        router.close()

        assert detour() is None
        wait_until("all is freed", lambda: resources() == before, period_s=0.05)
        assert torch.equal(replica.step(), replica.stock_gradients)

    gang.run(work, RANKS)


def test_a_collective_that_has_failed_keeps_nothing_that_it_used():
    result = futures.new_result(torch.device("cpu"))
    work, used = futures.work_of(result), []

    def collective():
        connections = threading.Event()
        used.append(weakref.ref(connections))

        def receive():  # a traceback keeps its closure, even after `clear_frames`
            raise OSError(f"closed: {connections.is_set()}")

        receive()

    futures.run_or_fail(collective, result)

    with pytest.raises(RuntimeError, match="OSError: closed"):
        dist.Work.unbox(work).get_future().wait()
    assert used[0]() is None


@pytest.mark.parametrize("route", ["ring", "multipath"], indirect=True)
def test_a_route_goes_when_its_subgroup_is_destroyed(gang, route):
    def work(_):
        group = dist.new_group()
        replica = Replica(process_group=group)
        only_there = replace(Directive.decode(route), groups=(group_for(group).name,))
        assert replica.follow(only_there.encode()).is_rerouted()
        dist.barrier()

        dist.destroy_process_group(group)
        successor = Replica()
        assert not routes_in_force()
        assert successor.follow(directive(2, None, multipath=True)).is_rerouted()

    gang.run(work, RANKS)


@pytest.mark.parametrize("route", ["multipath", "aggregator"], indirect=True)
def test_a_signals_handler_may_exit_while_the_rank_waits_for_its_gradients(gang, route):
    gang.meet_at_the_end = False

    def signal_once_waiting():
        main = threading.main_thread().ident
        wait_until(
            "the backward pass waits",
            lambda: sys._current_frames()[main].f_code is threading.Condition.wait.__code__,
            period_s=0.05,
        )
        signal.pthread_kill(main, signal.SIGTERM)

    def work(rank):
        replica = Replica().follow(route)
        dist.barrier()
        if rank:
            wait_until("rank 0 exits", (gang.folder / "exited").exists, period_s=0.05)
            return
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
        loss = replica.model(torch.ones(WIDTH), (0, 1)).sum()
        threading.Timer(0.1, signal_once_waiting).start()
        with pytest.raises(SystemExit, match="7"):
            loss.backward()
        (gang.folder / "exited").touch()

    gang.run(work, RANKS)


def test_a_destroyed_groups_store_is_freed_so_that_another_can_take_its_port(gang, route):
    def work(rank):
        with socket.create_server(("127.0.0.1", 0)) as free:
            ports = [free.getsockname()[1]]
        dist.broadcast_object_list(ports)
        dist.barrier()
        dist.destroy_process_group()
        dist.init_process_group("gloo", f"tcp://127.0.0.1:{ports[0]}", world_size=RANKS, rank=rank)
        assert Replica().follow(route).is_rerouted()
        gc.collect()
        dist.barrier()
        dist.destroy_process_group()
        if rank == 0:
            socket.create_server(("127.0.0.1", ports[0])).close()

    gang.meet_at_the_end = False
    gang.run(work, RANKS)
