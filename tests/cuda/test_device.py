"""The rules of CUDA and NCCL that the emulated GPU models, in plain torch.

They must hold on a real GPU too, so a run there checks the emulator. On real hardware a kernel's
first launch may wait for the whole device, so each test first runs what it is going to launch.
"""

import multiprocessing
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(100)]

BUSY_CYCLES = 2_000_000_000
"""A second or more, at the 2 GHz or less of a GPU's clock. The host needs a few milliseconds."""


@pytest.fixture
def alone(gang, gpus):
    """Runs a function in a fresh process with no NCCL. This one must never start CUDA."""

    def run(work):
        (result,) = gang.run(lambda _: work(), ranks=1)
        return result

    return run


@pytest.fixture
def two_gpus(gang, gpus, emulated):
    if emulated:
        gang.environment["EMULATED_GPUS"] = "2"
    elif gpus < 2:
        pytest.skip("it needs two GPUs")


def zeros(size=1):
    return torch.zeros(size, device="cuda")


def mark():
    """An event at the end of the current stream."""
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def keep_busy():
    """Occupies the current stream, and returns an event that is reached when that is over."""
    torch.cuda._sleep(BUSY_CYCLES)
    return mark()


def warm_up(*launches):
    torch.cuda._sleep(1)
    mark()
    for launch in launches:
        launch()
    torch.cuda.synchronize()


def in_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


# Streams and events


def test_the_host_runs_ahead_of_the_device_until_it_reads_a_result(alone):
    def work():
        count = zeros()
        warm_up(lambda: count.add_(0))
        idle = keep_busy()
        count.add_(1)
        assert not idle.query()
        assert count.item() == 1
        assert idle.query()

    alone(work)


def test_the_host_can_be_only_about_a_thousand_launches_ahead(alone):
    def work():
        count = zeros()
        warm_up(lambda: count.add_(0))
        keep_busy()
        idle = keep_busy()
        launches = 0
        while not idle.query():
            count.add_(1)
            launches += 1
        return launches

    assert 256 < alone(work) < 4096


@pytest.mark.parametrize(("waits", "expected"), [(True, 1), (False, 0)])
def test_a_stream_sees_anothers_result_only_if_it_waits_for_it(alone, waits, expected):
    def work():
        written, read = zeros(), zeros()
        side = torch.cuda.Stream()
        warm_up(lambda: torch.neg(written.add_(0), out=read))
        idle = keep_busy()
        written.add_(1)
        if waits:
            side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.neg(written, out=read)
        assert not idle.query(), "a stream's wait must not hold the host"
        torch.cuda.synchronize()
        return -read.item()

    assert alone(work) == expected


def test_events_time_the_device_and_have_no_time_until_they_are_reached(alone):
    def work():
        warm_up()
        start = mark()
        end = keep_busy()
        with pytest.raises(RuntimeError):
            start.elapsed_time(end)
        end.synchronize()
        return start.elapsed_time(end)

    assert alone(work) > 500


# Memory


@pytest.mark.parametrize(("is_recorded", "expected"), [(True, 1), (False, 2)])
def test_memory_that_is_freed_under_another_stream_is_reused_unless_recorded(
    alone, is_recorded, expected
):
    def work():
        read = zeros()
        source = torch.full((1,), 1.0, device="cuda")
        side = torch.cuda.Stream()
        warm_up(lambda: read.neg_())
        with torch.cuda.stream(side):
            keep_busy()
            torch.neg(source, out=read)
        if is_recorded:
            source.record_stream(side)
        del source
        torch.full((1,), 2.0, device="cuda")
        torch.cuda.synchronize()
        return -read.item()

    assert alone(work) == expected


@pytest.mark.parametrize("is_pinned", [True, False])
def test_a_copy_to_the_host_is_asynchronous_only_into_pinned_memory(alone, is_pinned):
    def work():
        on_device = torch.ones(1, device="cuda")
        on_host = torch.zeros(1, pin_memory=is_pinned)
        warm_up(on_device.cpu)
        keep_busy()
        on_host.copy_(on_device, non_blocking=True)
        at_return = on_host.item()
        torch.cuda.synchronize()
        return at_return, on_host.item()

    assert alone(work) == ((0, 1) if is_pinned else (1, 1))


@pytest.mark.parametrize("destination", ["cuda:0", "cuda:1"])
def test_a_copy_waits_for_its_sources_device_whichever_is_current(alone, two_gpus, destination):
    def work():
        source = torch.zeros(1, device="cuda:1")
        with torch.cuda.device(1):
            keep_busy()
        source.add_(1)
        return source.to(destination, copy=True).item()

    assert alone(work) == 1


def test_random_kernels_draw_from_the_devices_generator_alone(alone):
    def work():
        def draw():
            return torch.nn.functional.dropout(torch.rand(64, device="cuda")).tolist()

        host_state = torch.get_rng_state()
        device_state = torch.cuda.get_rng_state()
        first = draw()
        assert draw() != first
        torch.cuda.set_rng_state(device_state)
        assert draw() == first
        assert torch.equal(torch.get_rng_state(), host_state)

    alone(work)


# Processes and threads


def can_use_cuda_after_a_fork():
    child = multiprocessing.get_context("fork").Process(target=zeros)
    child.start()
    child.join()
    return child.exitcode == 0


def test_cuda_does_not_survive_a_fork_once_it_has_started(alone):
    def work():
        torch.cuda.device_count()
        assert can_use_cuda_after_a_fork()
        zeros()
        assert not can_use_cuda_after_a_fork()

    alone(work)


def test_a_new_thread_starts_on_device_0_and_makes_a_context_there(alone, two_gpus):
    def work():
        torch.cuda.set_device(1)
        assert zeros().device.index == 1
        assert not torch._C._cuda_hasPrimaryContext(0)
        assert in_another_thread(zeros).device.index == 0
        assert torch._C._cuda_hasPrimaryContext(0)

    alone(work)


# Graphs


def test_a_capture_runs_only_the_hosts_work_and_a_replay_only_the_devices(alone):
    def work():
        count = zeros()
        calls = []

        def step():
            count.add_(1)
            calls.append("step")

        warm_up(lambda: count.add_(0))
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step()
        assert (count.item(), len(calls)) == (0, 1)
        for _ in range(3):
            graph.replay()
        assert (count.item(), len(calls)) == (3, 1)

    alone(work)


def survives_a_capture(action, mode="global"):
    count = zeros()
    warm_up(lambda: count.add_(0))
    try:
        with torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode=mode):
            count.add_(1)
            action()
    except RuntimeError:
        return False
    return True


def test_waiting_for_the_device_spoils_a_capture(alone):
    assert not alone(lambda: survives_a_capture(zeros().item))


@pytest.mark.parametrize(("mode", "survives"), [("global", False), ("thread_local", True)])
def test_another_threads_event_query_spoils_a_capture_in_the_default_mode(alone, mode, survives):
    def work():
        earlier = mark()

        def query_and_ignore_errors():
            with ThreadPoolExecutor(1) as pool:
                pool.submit(earlier.query)

        return survives_a_capture(query_and_ignore_errors, mode)

    assert alone(work) == survives


# NCCL


class Signal:
    """A flag that one rank's host raises for another's, which takes no part of CUDA."""

    def __init__(self):
        self._event = multiprocessing.get_context("fork").Event()
        self.give, self.is_given = self._event.set, self._event.is_set

    def wait(self):
        assert self._event.wait(60), "the other rank's host is held up"


def stays_unreached(event):
    """Whether the event is unreached even when it has had ample time."""
    time.sleep(0.5)
    return not event.query()


def sequence_number():
    return dist.group.WORLD._get_sequence_number_for_group()


def test_collectives_give_the_right_numbers(on_gpu):
    def work(rank):
        def own():
            return torch.tensor([1.0, 2.0], device="cuda") * 10**rank

        summed, averaged, largest, broadcast = own(), own().bfloat16(), own().long(), own()
        gathered, scattered, exchanged = zeros(4), zeros(1), zeros(2)
        dist.all_reduce(summed)
        dist.all_reduce(averaged, dist.ReduceOp.AVG)
        dist.all_reduce(largest, dist.ReduceOp.MAX)
        dist.broadcast(broadcast, src=1)
        dist.all_gather(list(gathered.chunk(2)), own())
        dist.reduce_scatter(scattered, list(own().chunk(2)))
        dist.all_to_all_single(exchanged, own())

        assert summed.tolist() == [11, 22]
        assert averaged.tolist() == [5.5, 11]
        assert largest.tolist() == [10, 20]
        assert broadcast.tolist() == [10, 20]
        assert gathered.tolist() == [1, 2, 10, 20]
        assert scattered.tolist() == [[11], [22]][rank]
        assert exchanged.tolist() == [[1, 10], [2, 20]][rank]

    on_gpu.run(work, ranks=2)


def test_a_communicators_first_collective_holds_the_host_until_all_have_come(on_gpu):
    on_gpu.device_id = None  # so that torch makes the communicator at its first use
    first_is_calling, last_is_calling = Signal(), Signal()

    def work(rank):
        values = zeros()
        if rank == 0:
            first_is_calling.give()
        else:
            first_is_calling.wait()
            time.sleep(0.5)
            last_is_calling.give()
        dist.all_reduce(values, async_op=True)
        assert last_is_calling.is_given()

    on_gpu.run(work, ranks=2)


def test_later_collectives_hold_only_the_stream_and_are_counted_when_queued(on_gpu):
    has_looked = Signal()

    def work(rank):
        values = zeros()
        warm_up(lambda: dist.all_reduce(values))
        before = sequence_number()
        if rank == 1:
            has_looked.wait()
        for _ in range(3):
            dist.all_reduce(values, async_op=True).wait()
        if rank == 0:
            assert stays_unreached(mark())
            assert sequence_number() == before + 3
            has_looked.give()
        torch.cuda.synchronize()

    on_gpu.run(work, ranks=2)


def test_a_communicators_operations_keep_their_order_across_streams(on_gpu):
    def work(_):
        first, second = zeros(), zeros()
        side = torch.cuda.Stream()
        warm_up(lambda: dist.all_reduce(first))
        idle = keep_busy()
        dist.all_reduce(first)
        with torch.cuda.stream(side):
            dist.all_reduce(second)
        side.synchronize()
        assert idle.query()

    on_gpu.run(work, ranks=2)


def test_a_large_send_holds_its_stream_until_it_is_received(on_gpu):
    has_looked = Signal()

    def work(rank):
        values = zeros(16 * 2**20)  # 64 MiB, which is more than NCCL buffers
        transfer = dist.isend if rank == 0 else dist.irecv
        warm_up(lambda: transfer(values, 1 - rank).wait())
        if rank == 1:
            has_looked.wait()
        transfer(values, 1 - rank).wait()
        if rank == 0:
            assert stays_unreached(mark())
            has_looked.give()
        torch.cuda.synchronize()

    on_gpu.run(work, ranks=2)


def test_a_captured_collective_is_counted_at_its_capture_and_never_at_a_replay(on_gpu):
    def work(_):
        values = zeros()
        warm_up(lambda: dist.all_reduce(values))
        values.fill_(1)
        before = sequence_number()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            dist.all_reduce(values)
        assert sequence_number() == before + 1
        for _ in range(3):
            graph.replay()
        assert values.item() == 2**3
        assert sequence_number() == before + 1

    on_gpu.run(work, ranks=2)
