"""An aggregator inside the first spine, where a switch's FPGA would sit."""

import base64
import sys
from pathlib import Path

from paceline_lab.cluster.site import Site
from paceline_lab.cluster.topology import AGGREGATOR_IP, SPINES
from paceline_lab.host import LabError, run
from paceline_lab.install import NAMESPACE

_NAME = "aggregator"


def start_aggregator(site: Site) -> None:
    """Or, if it runs already, give it the key that the chart has now."""
    if site.has_leaves:
        raise LabError("the aggregator needs nodes that are linked to the spines, with no leaves")
    secrets = site.kubectl.within(NAMESPACE).items(
        "secrets", "--field-selector=metadata.name=paceline-aggregator"
    )
    if not secrets:
        raise LabError(f"the aggregator needs the chart's key: install paceline in {NAMESPACE}")
    key, host = site.folder / "aggregator.key", SPINES[0].name
    key.touch(0o600)
    key.write_bytes(base64.b64decode(secrets[0]["data"]["key"]))

    def listens() -> bool:
        return AGGREGATOR_IP in run(*site.inside(host), "ss", "--listening", "--tcp", "--numeric")

    if not listens():
        site.ip(host, f"address replace {AGGREGATOR_IP}/32 dev lo")
        command = Path(sys.executable).with_name("paceline-agent"), "aggregate"
        site.start(_NAME, host, *command, f"--key-file={key}", f"--address={AGGREGATOR_IP}")
        site.wait_until("the aggregator listens", listens)
