"""The lab's address plan. The third byte of each of a node's addresses is its number."""

from dataclasses import dataclass

CONTROL_PLANE = "control"
CONTROL_IP = "10.77.0.1"
API_PORT = 6443
FABRIC_NETWORK = "10.80.0.0/16"
POD_NETWORK = "10.244.0.0/16"
SERVICE_NETWORK = "10.96.0.0/16"
API_SERVICE_IP = "10.96.0.1"
AGGREGATOR_IP = "10.81.0.1"
MTU = 9000


@dataclass(frozen=True)
class Node:
    number: int

    @property
    def name(self) -> str:
        return f"node-{self.number}"

    @property
    def management_ip(self) -> str:
        return f"10.77.0.{10 + self.number}"

    @property
    def fabric_ip(self) -> str:
        """Reached through any spine."""
        return f"10.80.{self.number}.2"

    @property
    def leaf(self) -> "Leaf":
        """Neighbours alternate, so that a ring crosses the spines at every hop."""
        return Leaf(2 - self.number % 2)

    @property
    def pod_subnet(self) -> str:
        return f"10.244.{self.number}.0/24"

    @property
    def path_group(self) -> int:
        """The next-hop group through which the other nodes reach this one's pods."""
        return 100 + self.number


@dataclass(frozen=True)
class Spine:
    number: int

    @property
    def name(self) -> str:
        return f"spine-{self.number}"

    @property
    def network(self) -> str:
        """Reached through this spine alone."""
        return f"10.{80 + self.number}.0.0/16"

    def own_ip(self, towards: Node) -> str:
        return f"10.{80 + self.number}.{towards.number}.1"

    def node_ip(self, node: Node) -> str:
        return f"10.{80 + self.number}.{node.number}.2"


@dataclass(frozen=True)
class Leaf:
    number: int

    @property
    def name(self) -> str:
        return f"leaf-{self.number}"

    def link(self, spine: Spine) -> tuple[str, str]:
        """The spine's address on their link, and its own."""
        network = f"10.79.{10 * spine.number + self.number}"
        return f"{network}.1", f"{network}.2"


NODES = tuple(map(Node, range(1, 5)))
SPINES = tuple(map(Spine, range(1, 5)))
LEAVES = tuple(map(Leaf, range(1, 3)))
