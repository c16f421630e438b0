"""The faults that a cluster other than the lab can have, under the names that the lab uses."""

from dataclasses import dataclass, field

import pytest

from paceline_lab.cluster.faults import slow_stage
from paceline_lab.host import run
from paceline_lab.kubectl import Kubectl

_DEVICE = "dev eth0"


@dataclass
class PortableFaults:
    kubectl: Kubectl
    node_shell: list[str]
    """Put before a node's name and a command, runs it there as root."""
    _delays: dict[str, dict[str, str]] = field(default_factory=dict)

    def __call__(self, name, *arguments):
        match name, *arguments:
            case "delay", one, other, time:
                if not self.node_shell:
                    pytest.skip("it needs a slow link, and PACELINE_E2E_NODE_SHELL is not set")
                for node, peer in (one, other), (other, one):
                    self._set_delays(node, self._delays.get(node, {}) | {peer: time})
            case "slow-stage", node, factor:
                assert slow_stage(self.kubectl, node, factor)
            case ("clear",):
                for node in self._delays:
                    self._set_delays(node, {})
                slow_stage(self.kubectl, None, 1)
            case _:
                pytest.skip(f"it needs the lab's spines or control plane, for `fault {name}`")

    def _set_delays(self, node, delays):
        held = {self._networks(peer): time for peer, time in delays.items()}
        script = netem_script(held, replace=bool(self._delays.get(node)))
        run(*self.node_shell, node, "tc", "-batch", "-", stdin=script)
        self._delays[node] = delays

    def _networks(self, node):
        body = self.kubectl.get("node", node)
        own = (each for each in body["status"]["addresses"] if each["type"] == "InternalIP")
        return body["spec"]["podCIDR"], next(own)["address"]


def netem_script(delays, replace):
    """Everything takes the first band, but for what is bound for a delayed peer's networks."""
    lines = [f"qdisc delete {_DEVICE} root"] * replace
    if delays:
        lines.append(f"qdisc add {_DEVICE} root handle 1: prio bands 9 priomap{' 0' * 16}")
    for band, (networks, time) in enumerate(delays.items(), start=2):
        lines.append(f"qdisc add {_DEVICE} parent 1:{band} netem delay {time} limit 100000")
        choose = f"filter add {_DEVICE} parent 1: protocol ip prio 1 u32 match ip dst"
        lines += (f"{choose} {network} flowid 1:{band}" for network in networks)
    return "".join(f"{line}\n" for line in lines)
