"""Ranks whose sets of connections take set times, and jobs to hold to their stock runs."""

from types import SimpleNamespace
from weakref import WeakKeyDictionary

import torch.distributed as dist

import pipelines
import rerouting
from paceline.wire.reconnect import Reconnection
from paceline_torch import _process
from paceline_torch._c10d import users_groups
from paceline_torch._plugins.routes import stopwatch
from paceline_torch._plugins.routes.plugin import Routes
from paceline_torch._plugins.routes.sample import Sample
from ranks import STEPS_TO_AGREE, directive, publish

SLOW_MS, COLLIDING_MS, QUICK_MS = 1500, 300, 150


class Paths:
    """The samples are really sent, but the stopwatch reads a clock that only this class moves."""

    def __init__(self, *times_ms):
        """Each set takes the next time as it is first timed. Only the last rank sees that."""
        self.times_ms = WeakKeyDictionary()
        """By process group."""
        self._coming_ms, self._now_s = list(times_ms), 0.0
        send = Sample.send

        def timed_send(sample, process_group):
            send(sample, process_group)
            if process_group not in self.times_ms:
                self.times_ms[process_group] = self._coming_ms.pop(0)
            sees_it = process_group.rank() == process_group.size() - 1
            self._now_s += self.times_ms[process_group] / 1000 if sees_it else 0.001

        Sample.send = timed_send
        stopwatch.time = SimpleNamespace(perf_counter=lambda: self._now_s)


def asking(generation, number=1, beside=None, **fields):
    usual = {"candidates": 4, "budget_ms": 60_000, "healthy_percent": 15}
    request = Reconnection(number=number, **usual | fields)
    return directive(generation, None, remediation="r", reconnect=request, **beside or {})


def follow(training, text):
    publish(text)
    training.run(STEPS_TO_AGREE + 1)


def router():
    return _process.runtime.plugin(Routes).router


def last_draws():
    return router().record.reconnect.draws


def sent_on_own_connections(training):
    """How many operations the backends of the job's own groups begin in a step."""

    def begun():
        return sum(group._get_sequence_number_for_group() for group in users_groups())

    before = begun()
    training.run(1)
    return begun() - before


def build(kind, device="cpu"):
    """A job in which every rank is a node."""
    rerouting.as_nodes(dist.get_rank())
    if kind in rerouting.PARALLEL:
        return rerouting.Training(kind, device)
    pipelines.instrument()
    training = pipelines.Job(kind, ranks=dist.get_world_size(), device=device).build()
    training.run(3)
    return training


def numbers_of(training):
    return training.digests if isinstance(training, rerouting.Training) else training.numbers


def check_bits_through_a_draw(gang, stock_gang, kind, device, between=lambda: None):
    """A job moves, moves again and goes back, and has the numbers of one that is left alone."""

    def stock(rank):
        training = build(kind, device)
        training.run(3 * (STEPS_TO_AGREE + 1) + 2)
        return numbers_of(training)

    def drawing(rank):
        training = build(kind, device)
        paths = Paths(SLOW_MS, COLLIDING_MS, QUICK_MS, QUICK_MS)
        check_nothing_is_left = between()
        follow(training, asking(1))
        on_own, first = sent_on_own_connections(training), last_draws()

        (home,) = router().switchboard.homes.values()
        paths.times_ms[home.connections.process_group] = SLOW_MS
        del home
        follow(training, asking(2, number=2))
        second = last_draws()

        follow(training, directive(3, None))
        assert not router().switchboard.homes
        training.run(1)
        if check_nothing_is_left:
            check_nothing_is_left()
        return numbers_of(training), on_own, [*first, *second]

    numbers, on_own, draws = zip(*gang.run(drawing, ranks=3), strict=True)

    assert list(numbers) == stock_gang.run(stock, ranks=3)
    assert on_own == (0, 0, 0)
    assert draws[0] == draws[1] == draws[2]
    times = [(draw.present_ms, draw.candidates_ms, draw.has_switched) for draw in draws[0]]
    assert times == [(SLOW_MS, (COLLIDING_MS, QUICK_MS), True), (SLOW_MS, (QUICK_MS,), True)]
