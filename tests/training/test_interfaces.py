"""Which network interfaces Paceline may use, given the job's own settings."""

import pytest
import torch.distributed as dist

from paceline_torch import _c10d
from paceline_torch._transport import interfaces
from paceline_torch._transport.interfaces import Interface, ruled_out_towards, usable_interfaces

NAMES = "eth0", "eth1", "eth10", "ib0", "docker0"
HOST = [Interface(name, f"10.0.{n}.1", f"10.0.{n}.0/24") for n, name in enumerate(NAMES)]
HOST.append(Interface("lo", "127.0.0.1", "127.0.0.0/8"))


@pytest.fixture
def configure(monkeypatch):
    monkeypatch.setattr(interfaces, "_present", HOST.copy)

    def set_variables(**settings):
        for owner in "NCCL", "GLOO", "PACELINE":
            monkeypatch.setenv(f"{owner}_SOCKET_IFNAME", settings.get(owner, ""))

    return set_variables


@pytest.mark.parametrize(
    ("backend", "settings", "expected"),
    [
        ("gloo", {}, "eth0 eth1 eth10 ib0"),
        ("gloo", {"GLOO": "eth1"}, "eth1"),
        ("gloo", {"GLOO": "ib0,eth0", "NCCL": "eth"}, "ib0 eth0"),
        ("gloo", {"NCCL": "^eth1"}, "eth0 ib0"),
        ("nccl", {"NCCL": "^=eth1"}, "eth0 eth10 ib0"),
        ("nccl", {"NCCL": "ib", "GLOO": "eth0"}, "ib0"),
        ("nccl", {"NCCL": "=eth1,eth0"}, "eth1 eth0"),
        ("nccl", {"GLOO": "eth0"}, "eth0"),
        ("nccl", {"NCCL": "absent"}, ""),
        ("gloo", {"GLOO": "eth0", "PACELINE": "ib0,eth10"}, "ib0 eth10"),
        ("nccl", {"NCCL": "eth", "PACELINE": "^=eth1"}, "eth0 eth10"),
    ],
)
def test_only_what_the_job_allows_is_used(configure, backend, settings, expected):
    configure(**settings)
    assert [each.name for each in usable_interfaces(backend)] == expected.split()


def test_pacelines_gloo_groups_keep_off_what_nccl_may_not_use(configure, monkeypatch):
    configure(NCCL="^eth")
    monkeypatch.setattr(dist.ProcessGroupGloo, "create_device", lambda **how: how)
    assert _c10d._gloo_device() == {"interface": "ib0"}


@pytest.mark.parametrize(
    ("settings", "ruled_out"),
    [({}, None), ({"GLOO": "eth0"}, "lo"), ({"GLOO": "eth0", "PACELINE": "lo"}, None)],
)
def test_the_way_to_an_aggregator_must_be_allowed_too(configure, settings, ruled_out):
    configure(**settings)
    assert ruled_out_towards("127.0.0.1", "gloo") == ruled_out
