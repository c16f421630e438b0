"""Probes over real UDP on the loopback, and what an agent makes of a plan that has expired."""

import random
import select
import socket
from contextlib import closing

import pytest

from paceline.api.fabric import MAX_PATHS, Probes
from paceline.api.orders import AgentConfig
from paceline.api.paths import Cut, PathPlan
from paceline.fabric.tenants import MAX_PEERS
from paceline_agent.paths.expiry import Expiry
from paceline_agent.paths.packets import FRAMING_BYTES, PROBE_BYTES, Probe, ProbeSocket
from paceline_agent.paths.prober import train_interval_s, train_length
from paceline_agent.paths.tally import SINGLES_A_SECOND, Single, Tally, Train
from simulated_fabric import PATHS, Wire, fabric, probe_result

KEY = b"the fabric's"
REQUEST = Probe(answer=False, marked=False, number=7)


def answers_to(*packets):
    """A sound probe follows them, so that the end of the answers is known."""
    with (
        closing(ProbeSocket("127.0.0.1", 0, KEY, dscp=0)) as responder,
        socket.socket(type=socket.SOCK_DGRAM) as asker,
    ):
        asker.settimeout(10)
        last = responder.seal(REQUEST._replace(number=2**63))
        for packet in *packets, last:
            asker.sendto(packet, responder._socket.getsockname())
        select.select([responder], [], [], 10)
        responder.answer_all(by_same_interface=True)
        answers = []
        while (answer := asker.recv(65_535))[6:14] != last[6:14]:
            answers.append(answer)
        return answers


def sealed(probe=REQUEST, key=KEY, address="127.0.0.1", size=PROBE_BYTES):
    with closing(ProbeSocket(address, 0, key, dscp=0)) as sender:
        return sender.seal(probe, size)


def test_the_responder_answers_with_no_more_than_it_got():
    assert list(map(len, answers_to(sealed(), sealed(size=8000)))) == [PROBE_BYTES] * 2


def test_the_responder_answers_only_the_fabrics_own_requests():
    assert not answers_to(
        sealed(key=b"another fabric's"),
        sealed(address="127.0.0.2"),  # overheard, and sent again from elsewhere
        sealed(REQUEST._replace(answer=True)),  # or two responders could be set on each other
        sealed()[:-1],
        b"",
        bytes(PROBE_BYTES),
    )


@pytest.mark.parametrize("targets", [1, 12, MAX_PEERS * MAX_PATHS])
@pytest.mark.parametrize("probes", [Probes(), Probes(budget_mbps=2, packet_bytes=512)], ids=str)
def test_probes_and_answers_fit_the_budget(probes, targets):
    small = PROBE_BYTES + FRAMING_BYTES
    train = train_length(probes) * (probes.packet_bytes + FRAMING_BYTES + small)
    interval_s = train_interval_s(probes, targets)
    bytes_a_second = train / interval_s + 2 * small * targets * SINGLES_A_SECOND

    assert 0 < 8 * bytes_a_second <= probes.budget_mbps * 1e6 + 1


def tally(arrival_gaps_us, singles=(0.1,) * 40):
    result = Tally("n1", "a")
    result.singles.extend(Single(0, ms) for ms in singles)
    for _ in range(3):
        arrivals = [1000 * sum(arrival_gaps_us[:n]) for n in range(12)]
        result.trains.append(Train(64_000, [20_000 * n for n in range(12)], arrivals))
    return result.result()


def test_a_trains_rate_is_read_after_the_limits_burst_and_never_from_the_senders_own_pace():
    limited, free = tally([20] * 4 + [3200] * 7), tally([20] * 11)

    assert (limited.trains_mbps, limited.held_back) == ((20, 20, 20), True)
    assert not free.held_back


def test_a_probe_is_lost_only_when_it_has_had_time_to_come_back():
    assert tally([20] * 11, [0.1] * 30 + [None] * 10).lost == 0
    assert tally([20] * 11, [0.1] * 20 + [None] * 20).dead


@pytest.mark.parametrize(
    ("wires", "restored"),
    [
        pytest.param({}, True, id="healthy"),
        pytest.param({"b": Wire(mbps=20)}, False, id="still narrow"),
        pytest.param(dict.fromkeys(PATHS, Wire(loss=0.5)), False, id="as lossy as the others"),
        pytest.param(dict.fromkeys(PATHS, Wire(loss=1)), False, id="no peer answers"),
    ],
)
def test_an_expired_cut_ends_only_when_the_nodes_own_probes_find_its_path_healthy(wires, restored):
    plan, dice = PathPlan(cuts=(Cut(path="b", weight=0),)), random.Random(0)
    config = AgentConfig(revision="", node="n0", key="", spec=fabric().spec, plan=plan)
    probes = [probe_result("n1", path, wires.get(path, Wire()), dice) for path in PATHS]
    expiry = Expiry()

    assert expiry.remainder(config, probes, now=0) == plan
    assert expiry.remainder(config, probes, now=30).empty == restored
