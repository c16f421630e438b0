"""Admits jobs, feeds their frames to their sums, and closes on whoever breaks the rules.

One thread serves all jobs and never blocks. A connection's turn is at most one window long.
"""

import contextlib
import logging
import select
import socket
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from paceline.wire.directive import MAX_SEATS
from paceline.wire.frames import (
    MESSAGE_BYTES,
    TEXT_BYTES,
    Frame,
    FrameError,
    FrameSocket,
    Hello,
    Kind,
    OversizedFrame,
)
from paceline.wire.tickets import Ticket, TicketError, read_key
from paceline_agent.aggregator import metrics
from paceline_agent.aggregator.sums import Memory, Pool, Reason, Sums, Violation

log = logging.getLogger(__name__)

_MAX_STRANGERS = 2 * MAX_SEATS
_SWEEP_S = 0.2
# A node that vanishes while its job is idle is found out within a minute.
_KEEP_ALIVE = {socket.TCP_KEEPIDLE: 30, socket.TCP_KEEPINTVL: 10, socket.TCP_KEEPCNT: 3}


@dataclass(eq=False)
class _Client:
    frames: FrameSocket
    name: str
    since: float = field(default_factory=time.monotonic)
    job: "_Job | None" = None
    seat: int = 0
    integers: NDArray[np.signedinteger] = field(default_factory=lambda: np.zeros(0, np.int32))
    awaits_room: bool = False


@dataclass(eq=False)
class _Job:
    ticket: Ticket
    session: tuple[int, int]
    bits: int
    slots: Memory
    sums: Sums
    seats: dict[int, _Client] = field(default_factory=dict)
    moved_at: float = field(default_factory=time.monotonic)
    """When it last completed a sum, or had nothing to wait for."""


class Aggregator:
    def __init__(self, listener: socket.socket, key_file: Path, pool: Pool, stall_s: float) -> None:
        self._listener, self._key_file = listener, key_file
        self._pool, self._stall_s = pool, stall_s
        self._clients: dict[int, _Client] = {}
        self._strangers: dict[_Client, None] = {}
        self._jobs: dict[str, _Job] = {}
        self._unfinished: dict[int, None] = {}
        self._summed_bytes = 0
        self._poll = select.epoll()
        listener.setblocking(False)
        self._poll.register(listener, select.EPOLLIN)

    def serve(self, stopped: threading.Event) -> None:
        swept_at = time.monotonic()
        while not stopped.is_set():
            due, self._unfinished = self._unfinished, {}
            for descriptor in due | dict(self._poll.poll(0 if due else _SWEEP_S)):
                if descriptor == self._listener.fileno():
                    self._accept()
                elif client := self._clients.get(descriptor):
                    self._attend(client)
            if (now := time.monotonic()) - swept_at >= _SWEEP_S:
                swept_at = now
                self._sweep(now)

    def _accept(self) -> None:
        if len(self._strangers) >= _MAX_STRANGERS:
            crowded = Violation(Reason.FULL, "too many connections have yet to show a ticket")
            self._drop(next(iter(self._strangers)), crowded)
        with contextlib.suppress(OSError):  # it has gone again, or descriptors have run out
            connection, (host, port) = self._listener.accept()
            client = _Client(FrameSocket(connection, TEXT_BYTES), f"{host}:{port}")
            self._clients[connection.fileno()], self._strangers[client] = client, None
            self._poll.register(connection, select.EPOLLIN)

    def _attend(self, client: _Client) -> None:
        try:
            self._flush(client)
            for _ in range(self._pool.window):
                if not (frame := client.frames.read()):
                    return
                if client.job:
                    self._add(client.job, client, frame)
                else:
                    self._admit(client, frame)
            self._unfinished[client.frames.socket.fileno()] = None
        except Violation as violation:
            self._drop(client, violation)
        except TicketError as error:
            self._drop(client, Violation(Reason.UNAUTHORIZED, str(error)))
        except FrameError as error:
            reason = Reason.OVERSIZED if isinstance(error, OversizedFrame) else Reason.MALFORMED
            self._drop(client, Violation(reason, str(error)))
        except (EOFError, OSError):
            self._drop(client, None)

    def _admit(self, client: _Client, frame: Frame) -> None:
        if frame.kind != Kind.HELLO:
            raise FrameError("the first frame must be a greeting")
        hello = Hello.decode(bytes(client.frames.payload[: frame.size]))
        ticket = Ticket.verified(hello.ticket, read_key(self._key_file), time.time())
        if not 0 <= hello.seat < ticket.seats <= MAX_SEATS:
            raise TicketError(f"the ticket has no seat {hello.seat}")
        job = self._job_for(ticket, hello)
        if hello.seat in job.seats:
            raise TicketError(f"seat {hello.seat} is taken")
        if (hello.bits, ticket.seats) != (job.bits, job.ticket.seats):
            raise FrameError("the nodes differ in their bits or their number")

        del self._strangers[client]
        client.job, client.seat, job.seats[hello.seat] = job, hello.seat, client
        client.frames.payload = memoryview(bytearray(MESSAGE_BYTES))
        client.integers = np.frombuffer(client.frames.payload, job.sums.dtype)
        connection = client.frames.socket
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, job.slots.nbytes // 2)
        for option, value in _KEEP_ALIVE.items():
            connection.setsockopt(socket.IPPROTO_TCP, option, value)
        client.frames.queue(Kind.WELCOME, self._pool.window)
        self._flush(client)

    def _job_for(self, ticket: Ticket, hello: Hello) -> _Job:
        session, job = (ticket.attempt, hello.generation), self._jobs.get(ticket.job_uid)
        if job and session < job.session:
            raise TicketError("the job has a later session")
        if job and session == job.session:
            return job
        if job:
            self._end(job, Violation(Reason.REPLACED, "the job has begun a later session"))
        slots = self._pool.take()
        job = _Job(ticket, session, hello.bits, slots, Sums(slots, ticket.seats, hello.bits))
        self._jobs[ticket.job_uid] = job
        log.info("Job %s: admitted, with %d nodes.", ticket.job_uid, ticket.seats)
        return job

    def _add(self, job: _Job, client: _Client, frame: Frame) -> None:
        count, rest = divmod(frame.size, job.sums.dtype.itemsize)
        if frame.kind != Kind.DATA or rest or not count:
            raise FrameError("a frame is not a message of whole integers")
        sums_sent = client.frames.frames_sent - 1  # the first was the welcome
        job.sums.add(client.seat, frame.number, client.integers[:count], sums_sent)
        self._summed_bytes += frame.size
        for number, total in job.sums.completed():
            job.moved_at = time.monotonic()
            for each in job.seats.values():
                each.frames.queue(Kind.SUM, number, total)
                # A broken connection is dropped in its own turn, which its error brings about.
                with contextlib.suppress(OSError):
                    self._flush(each)

    def _flush(self, client: _Client) -> None:
        frames = client.frames
        frames.flush()
        if frames.has_unsent != client.awaits_room:
            client.awaits_room = frames.has_unsent
            self._poll.modify(frames.socket, select.EPOLLIN | select.EPOLLOUT * frames.has_unsent)

    def _sweep(self, now: float) -> None:
        for client in [c for c in self._strangers if now - c.since > self._stall_s]:
            self._drop(client, Violation(Reason.STALLED, "no ticket was shown in time"))
        for job in list(self._jobs.values()):
            awaited = job.sums.awaited_seats()
            slow = [c for c in job.seats.values() if c.awaits_room or awaited >> c.seat & 1]
            if not slow and len(job.seats) == job.ticket.seats:
                job.moved_at = now
            elif now - job.moved_at > self._stall_s:
                if len(job.seats) < job.ticket.seats:
                    self._end(job, Violation(Reason.STALLED, "not all nodes have joined"))
                else:
                    why = f"seat {slow[0].seat} has stopped reading or sending"
                    self._drop(slow[0], Violation(Reason.STALLED, why))
        metrics.JOBS.set(len(self._jobs))
        metrics.CONNECTIONS.set(len(self._clients))
        metrics.SUMMED_BYTES.inc(self._summed_bytes)
        self._summed_bytes = 0

    def _drop(self, client: _Client, violation: Violation | None) -> None:
        """No sum can be completed without it, so its job's other nodes are told at once."""
        if violation:
            level = logging.WARNING if client.job else logging.DEBUG  # strangers could flood it
            log.log(level, "Closing the connection from %s: %s.", client.name, violation)
        self._close(client, violation)
        if job := client.job:
            del job.seats[client.seat]
            self._end(job, Violation(Reason.PEER_LEFT, f"seat {client.seat} has left"))

    def _end(self, job: _Job, why: Violation) -> None:
        for client in job.seats.values():
            self._close(client, why)
        self._pool.give_back(job.slots)
        del self._jobs[job.ticket.job_uid]
        log.info("Job %s: ended, since %s.", job.ticket.job_uid, why)

    def _close(self, client: _Client, violation: Violation | None) -> None:
        frames = client.frames
        if violation:
            metrics.CLOSED.labels(violation.reason).inc()
            frames.queue(Kind.GOODBYE, 0, str(violation).encode())
            with contextlib.suppress(OSError):
                frames.flush()
        self._strangers.pop(client, None)
        del self._clients[frames.socket.fileno()]
        frames.socket.close()
