"""Probes each path to each peer, and answers the peers' probes, on a thread of its own."""

import contextlib
import itertools
import random
import secrets
import selectors
import socket
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

from paceline.api.fabric import Probes
from paceline.api.orders import AgentConfig
from paceline.wire.paths import ProbeResult
from paceline_agent import metrics
from paceline_agent.paths.packets import FRAMING_BYTES, PROBE_BYTES, Arrival, Probe, ProbeSocket
from paceline_agent.paths.tally import SINGLES_A_SECOND, Single, Tally, Train

_MOST_AWAITED = 8192
_LEAST_TRAIN_PERIOD_S = 1.0
_BATCH_S = 0.02


@dataclass(frozen=True)
class _Target:
    address: str
    interface: int | None
    """0 for whichever the routes choose; None while the uplink does not exist."""
    sender: ProbeSocket
    tally: Tally


def train_length(probes: Probes) -> int:
    return probes.train_kib * 1024 // probes.packet_bytes


def train_interval_s(probes: Probes, targets: int) -> float:
    """Trains get what the budget leaves. A node answers as many probes as it sends."""
    small_bits = 8 * (PROBE_BYTES + FRAMING_BYTES)
    train_bits = train_length(probes) * (8 * (probes.packet_bytes + FRAMING_BYTES) + small_bits)
    spare_bits = probes.budget_mbps * 1e6 - targets * SINGLES_A_SECOND * 2 * small_bits
    return max(train_bits / spare_bits, _LEAST_TRAIN_PERIOD_S / max(1, targets))


class Prober:
    def __init__(self, config: AgentConfig) -> None:
        """Raises OSError if one of the node's addresses or ports cannot be had."""
        self._probes, self._paths = config.spec.probes, config.spec.paths
        self._by_uplink = all(path.uplink for path in self._paths)
        self._targets: dict[tuple[str, str], _Target] = {}
        self._awaited: dict[int, Single | Train] = {}
        self._numbers = itertools.count(secrets.randbits(62))  # so that no old answer fits
        self._lock, self._stopped = threading.Lock(), threading.Event()

        own, key = config.spec.by_name[config.node], config.key.encode()
        with contextlib.ExitStack() as stack:
            self._selector = stack.enter_context(selectors.DefaultSelector())

            def listen(address: str, port: int) -> ProbeSocket:
                opened = ProbeSocket(address, port, key, self._probes.dscp)
                stack.callback(opened.close)
                self._selector.register(opened, selectors.EVENT_READ, (opened, bool(port)))
                return opened

            # Trains have a port of their own, so that one that overflows costs no single probe.
            for address, offset in itertools.product(own.addresses, (0, 1)):
                listen(address, self._probes.port + offset)
            self._senders = [listen(own.address(index), 0) for index in range(len(self._paths))]
            self._resources = stack.pop_all()
        self._thread = threading.Thread(target=self._run, name="prober", daemon=True)
        self._thread.start()

    def aim(self, config: AgentConfig) -> None:
        nodes, targets = config.spec.by_name, {}
        for peer, (index, path) in itertools.product(config.peers, enumerate(self._paths)):
            address = nodes[peer].address(index)
            known = self._targets.get((address, path.name))
            tally = known.tally if known else Tally(peer, path.name)
            interface = _index_of(path.uplink) if path.uplink else 0
            targets[address, path.name] = _Target(address, interface, self._senders[index], tally)
        with self._lock:
            self._targets = targets

    def results(self) -> tuple[ProbeResult, ...]:
        with self._lock:
            return tuple(filter(None, (target.tally.result() for target in self._targets.values())))

    def close(self) -> None:
        self._stopped.set()
        self._thread.join()
        self._resources.close()

    def _run(self) -> None:
        singles_due = train_due = time.monotonic()
        turns = self._turns()
        while not self._stopped.is_set():
            ready = self._selector.select(min(singles_due, train_due) - time.monotonic())
            with self._lock:
                for key, _ in ready:
                    self._read(*key.data)
                if (now := time.monotonic()) >= singles_due:
                    singles_due = now + 1 / SINGLES_A_SECOND
                    for target in self._targets.values():
                        self._send_single(target)
                if now >= train_due:
                    # Uneven, so that two nodes' trains do not keep meeting at a third.
                    interval_s = train_interval_s(self._probes, len(self._targets))
                    train_due = now + interval_s * random.uniform(1, 1.1)
                    if next_up := next(turns):
                        self._send_train(next_up)
            # The kernel stamps each arrival, so reading them in batches blurs nothing.
            time.sleep(max(0, min(_BATCH_S, min(singles_due, train_due) - time.monotonic())))

    def _turns(self) -> Iterator[_Target | None]:
        while True:
            yield from list(self._targets.values()) if self._targets else [None]

    def _read(self, opened: ProbeSocket, responds: bool) -> None:
        if responds:
            metrics.PROBE_BYTES.inc(opened.answer_all(self._by_uplink))
            return
        for arrival in opened.receive():
            if arrival.probe.answer:
                self._note(arrival)

    def _note(self, arrival: Arrival) -> None:
        answer = arrival.probe
        match self._awaited.pop(answer.number, None):
            case Single() as single:
                single.rtt_ms = max(1, arrival.at_ns - single.sent_ns - answer.held_ns) / 1e6
                single.marked = answer.marked or arrival.marked
            case Train() as train:
                train.arrived_ns.append(answer.arrived_ns)

    def _send_single(self, target: _Target) -> None:
        single, interface = Single(0), target.interface
        target.tally.singles.append(single)
        if interface is not None:
            packet = target.sender.seal(self._await(single))
            single.sent_ns = time.time_ns()
            to = target.address, self._probes.port
            metrics.PROBE_BYTES.inc(target.sender.send(packet, to, interface))

    def _send_train(self, target: _Target) -> None:
        size, interface = self._probes.packet_bytes, target.interface
        train = Train(8 * (size + FRAMING_BYTES))
        target.tally.trains.append(train)
        if interface is None:
            return
        # Signed beforehand, so that they leave back to back.
        count = train_length(self._probes)
        packets = [target.sender.seal(self._await(train), size) for _ in range(count)]
        to, sent = (target.address, self._probes.port + 1), 0
        for packet in packets:
            sent += target.sender.send(packet, to, interface)
            train.sent_ns.append(time.time_ns())
        metrics.PROBE_BYTES.inc(sent)

    def _await(self, entry: Single | Train) -> Probe:
        number = next(self._numbers)
        self._awaited[number] = entry
        self._awaited.pop(number - _MOST_AWAITED, None)
        return Probe(answer=False, marked=False, number=number)


def _index_of(interface: str) -> int | None:
    with contextlib.suppress(OSError):
        return socket.if_nametoindex(interface)
    return None
