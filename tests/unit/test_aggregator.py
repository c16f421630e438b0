"""The aggregator, spoken to over its own protocol by clients that keep to it and that do not."""

import contextlib
import socket
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest
from prometheus_client import REGISTRY
from typer.testing import CliRunner

from aggregators import listening, ticket
from paceline.wire.frames import HEADER, MAGIC, MESSAGE_BYTES, Hello, Kind
from paceline_agent.cli import app
from paceline_lab.host import wait_until

WINDOW = 4


class Client:
    def __init__(self, endpoint):
        self.socket = socket.create_connection((endpoint.address, endpoint.port), timeout=10)
        self._reader = self.socket.makefile("rb")

    def send(self, kind, number, payload):
        self.socket.sendall(HEADER.pack(MAGIC, kind, len(payload), number) + payload)

    def greet(self, ticket, seat=0, generation=1, bits=32):
        hello = Hello(ticket=ticket, generation=generation, seat=seat, bits=bits)
        self.send(Kind.HELLO, 0, hello.encode())

    def add(self, number, values, dtype="<i4"):
        self.send(Kind.DATA, number, np.array(values, dtype).tobytes())

    def receive(self):
        _, kind, size, number = HEADER.unpack(self._reader.read(HEADER.size))
        return kind, number, self._reader.read(size)

    def sum(self, dtype="<i4"):
        kind, number, payload = self.receive()
        assert kind == Kind.SUM, payload
        return number, np.frombuffer(payload, dtype).tolist()

    def goodbye(self):
        kind, _, payload = self.receive()
        assert kind == Kind.GOODBYE
        with contextlib.suppress(ConnectionResetError):
            assert self._reader.read() == b""
        return payload.decode()

    def close(self):
        self._reader.close()
        self.socket.close()


class Served:
    def __init__(self, endpoint, stack):
        self._endpoint, self._stack = endpoint, stack

    def connect(self):
        return self._stack.enter_context(contextlib.closing(Client(self._endpoint)))

    def join(self, job, seats=2, **options):
        clients = [self.connect() for _ in range(seats)]
        for seat, client in enumerate(clients):
            client.greet(ticket(seats, job), seat, **options)
            assert client.receive() == (Kind.WELCOME, WINDOW, b"")
        return clients


@pytest.fixture
def serve(tmp_path):
    with contextlib.ExitStack() as stack:

        def start(**options):
            run, _, endpoint = listening(tmp_path, window=WINDOW, **options)
            stopped = threading.Event()
            threading.Thread(target=run, args=[stopped]).start()
            stack.callback(stopped.set)
            return Served(endpoint, stack)

        yield start


def closed(reason):
    return REGISTRY.get_sample_value("paceline_aggregator_closed_total", {"reason": reason})


def assert_sums(clients, number):
    for seat, client in enumerate(clients):
        client.add(number, [seat + 1, -number])
    total = sum(range(len(clients) + 1))
    assert {str(client.sum()) for client in clients} == {
        str((number, [total, -number * len(clients)]))
    }


@pytest.mark.parametrize(("bits", "dtype"), [(32, "<i4"), (16, "<i2")])
def test_sums_stream_through_reused_slots_in_order(serve, bits, dtype):
    clients = serve().join("a", seats=3, bits=bits)
    dice = np.random.default_rng(0)
    for first in range(0, 5 * WINDOW, WINDOW):
        sizes = dice.integers(1, MESSAGE_BYTES // 4, WINDOW, endpoint=True)
        values = [dice.integers(-1000, 1000, (3, size)) for size in sizes]
        for seat, client in enumerate(clients):
            for offset in dice.permutation(WINDOW):
                client.add(first + offset, values[offset][seat], dtype)
        for client in clients:
            for offset in range(WINDOW):
                assert client.sum(dtype) == (first + offset, values[offset].sum(0).tolist())


def test_jobs_are_kept_apart(serve):
    aggregator = serve()
    one, other = aggregator.join("one"), aggregator.join("other")
    one[0].add(0, [100])
    assert_sums(other, 0)
    one[1].add(0, [1])
    assert one[0].sum() == (0, [101])


@pytest.mark.parametrize(
    ("misdeed", "reason", "words"),
    [
        (lambda c: c.greet(ticket(2, key=b"another")), "unauthorized", "not signed with"),
        (lambda c: c.greet(ticket(2).replace(".2.", ".9.")), "unauthorized", "not signed with"),
        (lambda c: c.greet("é"), "unauthorized", "not signed with"),
        (lambda c: c.greet(ticket(2, lasts_s=-5)), "unauthorized", "expired"),
        (lambda c: c.greet(ticket(2), seat=2), "unauthorized", "no seat 2"),
        (lambda c: c.greet(ticket(2, "good"), seat=1), "unauthorized", "seat 1 is taken"),
        (lambda c: c.greet(ticket(2, "good"), generation=0), "unauthorized", "a later session"),
        (lambda c: c.greet(ticket(2), bits=8), "malformed", "cannot be read"),
        (lambda c: c.send(Kind.HELLO, 0, b"[" * 1000), "malformed", "cannot be read"),
        (lambda c: c.add(0, [1]), "malformed", "must be a greeting"),
        (lambda c: c.socket.sendall(b"GET / HTTP/1.1\r\n"), "malformed", "does not speak"),
        (lambda c: c.socket.sendall(HEADER.pack(MAGIC, 1, 2**31, 0)), "oversized", "the limit"),
    ],
)
def test_a_stranger_is_closed_and_counted_and_no_job_events(serve, misdeed, reason, words):
    aggregator, before = serve(), closed(reason)
    good, stranger = aggregator.join("good"), aggregator.connect()

    misdeed(stranger)

    assert words in stranger.goodbye()
    assert closed(reason) == before + 1
    assert_sums(good, 0)


@pytest.mark.parametrize(
    ("misdeed", "reason"),
    [
        (lambda c: (c.add(1, [1]), c.add(1, [1])), "duplicate"),
        (lambda c: c.add(0, [1, 0]), "duplicate"),
        (lambda c: c.add(1 + WINDOW, [1]), "overdrawn"),
        (lambda c: c.send(Kind.DATA, 1, b"odd"), "malformed"),
        (lambda c: c.send(Kind.DATA, 1, b""), "malformed"),
        (lambda c: c.send(Kind.SUM, 1, b"four"), "malformed"),
        (lambda c: c.socket.sendall(HEADER.pack(MAGIC, 3, MESSAGE_BYTES + 4, 1)), "oversized"),
    ],
)
def test_a_node_that_breaks_the_rules_ends_its_own_job_alone(serve, misdeed, reason):
    aggregator, before = serve(), closed(reason)
    good, bad = aggregator.join("good"), aggregator.join("bad")
    assert_sums(bad, 0)

    misdeed(bad[0])

    assert bad[0].goodbye()
    assert bad[1].goodbye() == "seat 0 has left"
    assert closed(reason) == before + 1
    assert_sums(good, 0)


def test_messages_of_unequal_length_are_not_summed(serve):
    first, second = serve().join("a")
    first.add(0, [1, 2])
    second.add(0, [1])
    assert "the nodes' messages differ in length" in (first.goodbye(), second.goodbye())


@pytest.fixture
def clock(monkeypatch):
    """The aggregator's. It stands still unless it `runs`, so that no set-up can be timed out."""

    def monotonic():
        last, clock.read_at = clock.read_at, time.monotonic()
        if clock.runs:
            clock.seconds += min(clock.read_at - last, 0.1)
        return clock.seconds

    clock = SimpleNamespace(monotonic=monotonic, time=time.time, runs=False)
    clock.seconds = clock.read_at = time.monotonic()
    monkeypatch.setattr("paceline_agent.aggregator.server.time", clock)
    return clock


def test_a_client_that_stops_reading_is_closed_and_an_idle_job_is_not(serve, clock):
    """Its credit ends when its buffers are full. It stalls if it keeps to that."""
    aggregator, before = serve(stall_s=0.3), closed("stalled") + closed("overdrawn")
    idle, (deaf, keen) = aggregator.join("idle"), aggregator.join("deaf")
    message, clock.runs = bytes(MESSAGE_BYTES), True

    for number in range(10_000):
        with contextlib.suppress(OSError):
            deaf.send(Kind.DATA, number, message)
        keen.send(Kind.DATA, number, message)
        if keen.receive()[0] == Kind.GOODBYE:
            break

    assert number < 1000
    assert closed("stalled") + closed("overdrawn") == before + 1
    clock.runs = False
    assert_sums(idle, 0)


def test_silence_is_timed_out_before_a_greeting_in_a_half_full_job_and_in_a_sum(serve, clock):
    aggregator, before = serve(jobs=3, stall_s=0.3), closed("stalled")
    idle, (waiting, silent) = aggregator.join("idle"), aggregator.join("slow")
    mute, alone = aggregator.connect(), aggregator.connect()
    alone.greet(ticket(2, "half"))
    alone.receive()
    waiting.add(0, [1])
    clock.runs = True

    assert mute.goodbye() == "no ticket was shown in time"
    assert alone.goodbye() == "not all nodes have joined"
    assert silent.goodbye() == "seat 1 has stopped reading or sending"
    assert closed("stalled") == before + 3
    clock.runs = False
    assert_sums(idle, 0)


def test_a_job_holds_one_share_of_the_pool_and_gives_it_back(serve):
    aggregator = serve(jobs=1)
    old = aggregator.join("a")
    old[0].add(0, [7, 7])
    new = aggregator.join("a", generation=2)
    assert old[1].goodbye() == "the job has begun a later session"
    assert_sums(new, 0)

    refused = aggregator.connect()
    refused.greet(ticket(2, "b"))
    assert refused.goodbye() == "it has no slots for another job"
    wait_until("it is shown", lambda: REGISTRY.get_sample_value("paceline_aggregator_jobs") == 1)
    new[0].close()
    new[1].goodbye()
    assert_sums(aggregator.join("b"), 0)


def test_a_new_key_needs_no_restart(serve, tmp_path):
    aggregator = serve()
    running = aggregator.join("a")
    (tmp_path / "key").write_text("another key, just as long\n")
    client = aggregator.connect()
    client.greet(ticket(1, "b", key=b"another key, just as long"))
    assert client.receive()[0] == Kind.WELCOME
    assert_sums(running, 0)


@pytest.mark.parametrize(("key", "words"), [(None, "cannot be read"), ("short", "at least 16")])
def test_the_command_names_what_is_wrong_with_its_key(tmp_path, key, words):
    if key:
        (tmp_path / "key").write_text(key)
    result = CliRunner().invoke(
        app, ["aggregate", f"--key-file={tmp_path / 'key'}"], env={"COLUMNS": "200"}
    )
    assert (result.exit_code, words in result.output) == (2, True)
