"""Threads that run one at a time on a simulated clock, so that thousands fit on one core."""

import heapq
import itertools
import threading
from collections.abc import Callable

_SHORTEST_SLEEP_S = 1e-6


def new_turn() -> threading.Lock:
    """A lock that the clock releases when its thread is to run."""
    turn = threading.Lock()
    turn.acquire()
    return turn


class Clock:
    """Stands in for the `time` module. Time passes only while all of its threads sleep."""

    def __init__(self) -> None:
        self._now = 0.0
        self._sleepers: list[tuple[float, int, threading.Lock]] = []
        self._arrivals = itertools.count()
        self._errors: list[BaseException] = []
        self._all_have_ended = threading.Event()

    def monotonic(self) -> float:
        return self._now

    def sleep(self, seconds: float) -> None:
        turn = new_turn()
        self.book(turn, max(seconds, _SHORTEST_SLEEP_S))
        self.wait_for(turn)

    def book(self, turn: threading.Lock, delay_s: float) -> None:
        """The thread that waits for this turn goes on after so long."""
        heapq.heappush(self._sleepers, (self._now + delay_s, next(self._arrivals), turn))

    def wait_for(self, turn: threading.Lock) -> None:
        self._hand_over()
        turn.acquire()

    def thread(self, target: Callable[[], None], name: str, daemon: bool) -> threading.Thread:
        """Like `threading.Thread`. Once started, it waits for its turn."""
        clock, turn = self, new_turn()

        class Simulated(threading.Thread):
            def start(self) -> None:
                clock.book(turn, 0)
                super().start()

            def run(self) -> None:
                turn.acquire()
                try:
                    target()
                except BaseException as error:
                    clock._errors.append(error)
                    clock._all_have_ended.set()
                else:
                    clock._hand_over()

        return Simulated(name=name, daemon=daemon)

    def run(self) -> None:
        """Runs the started threads to their ends. Raises the error of one that fails."""
        self._hand_over()
        self._all_have_ended.wait()
        if self._errors:
            raise self._errors[0]

    def _hand_over(self) -> None:
        if self._sleepers:
            self._now, _, turn = heapq.heappop(self._sleepers)
            turn.release()
        else:
            self._all_have_ended.set()


class Event:
    """Stands in for `threading.Event`. A wait that has a time limit always lasts that long."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._is_set = False
        self._waiting: list[threading.Lock] = []

    def set(self, after_s: float = 0.0) -> None:
        """Those that are waiting go on after so long."""
        self._is_set = True
        while self._waiting:
            self._clock.book(self._waiting.pop(), after_s)

    def is_set(self) -> bool:
        return self._is_set

    def wait(self, timeout: float | None = None) -> bool:
        if timeout is not None:
            self._clock.sleep(timeout)
        elif not self._is_set:
            self._waiting.append(turn := new_turn())
            self._clock.wait_for(turn)
        return self._is_set
