import asyncio
import contextlib
import random

import pytest

from fake_api import FakeApi
from paceline import kube
from paceline.controller.lease import DURATION_S, LEADER_LABEL, Lease, LeaseLostError
from paceline.kube import ApiError


class Election:
    """Two operators, each with a connection of its own and a clock that has its own zero."""

    def __init__(self):
        self.seconds, self.objects = 0, {}
        self.apis = FakeApi(self.objects), FakeApi(self.objects)
        self.leases = [self.start(n) for n in range(2)]

    def start(self, n):
        return Lease(self.apis[n], "system", "operator", f"pod-{n}", lambda: self.seconds + 999 * n)

    @property
    def leaders(self):
        return [n for n, lease in enumerate(self.leases) if lease.held]

    def run(self, seconds):
        async def run():
            for _ in range(seconds):
                self.seconds += 1
                for lease in self.leases:
                    with contextlib.suppress(ApiError):
                        await lease.try_to_hold()
                    assert len(self.leaders) <= 1

        asyncio.run(run())
        return self.leaders


def test_a_leader_that_is_cut_off_stops_before_the_standby_starts():
    election = Election()
    assert (election.run(30), election.leases[1].leader_is_alive) == ([0], True)

    election.apis[0].down = True
    assert election.run(DURATION_S - 2) == []
    assert election.run(2) == [1]

    election.apis[0].down = False
    with pytest.raises(LeaseLostError, match="pod-1 has taken over"):
        asyncio.run(election.leases[0].keep_renewing())


def test_a_leader_that_stops_hands_over_at_once():
    election = Election()
    election.run(3)
    asyncio.run(election.leases[0].release())

    assert election.run(1) == [1]


def test_a_restarted_container_takes_its_own_lease_back_at_once():
    election = Election()
    election.run(3)
    election.leases[0] = election.start(0)

    assert election.run(1) == [0]


@pytest.mark.parametrize("seed", range(5))
def test_outages_and_deletions_never_make_two_leaders(seed):
    election, dice = Election(), random.Random(seed)
    election.run(1)
    for _ in range(60):
        for api in election.apis:
            api.down = dice.random() < 0.4
        election.run(dice.randint(1, 12))
        if dice.random() < 0.2 and not any(api.down for api in election.apis):
            election.objects.clear()
            election.leases.reverse()  # so that the standby is the first to notice
            election.run(1)
            election.leases.reverse()

    for api in election.apis:
        api.down = False
    assert len(election.run(DURATION_S + 1)) == 1


def test_a_new_leader_takes_the_label_from_the_old():
    election = Election()
    for n, labels in enumerate([{LEADER_LABEL: "operator"}, {}]):
        metadata = {"namespace": "system", "name": f"pod-{n}", "labels": labels}
        election.apis[0].put(kube.PODS, {"metadata": metadata})

    asyncio.run(election.leases[1].label_leader())

    labels = [pod["metadata"].get("labels", {}) for pod in election.apis[0].of(kube.PODS)]
    assert labels == [{}, {LEADER_LABEL: "operator"}]
