import io

import pytest
from rich.console import Console

from builders import NOW
from paceline.analysis.fabric import print_fabric
from paceline.api.fabric import Fabric
from paceline.api.paths import PathHealth


@pytest.mark.parametrize("health", PathHealth)
def test_a_path_is_shown_in_any_state_of_health(health):
    nodes = [{"name": f"n{n}", "addresses": [f"10.0.{n}.2"], "group": 100 + n} for n in (1, 2)]
    paths = [{"name": name, "uplink": name} for name in "ab"]
    ready = {"type": "Ready", "status": "True", "reason": "Ready", "message": "It is ready."}
    status = {
        "conditions": [ready | {"lastTransitionTime": NOW}],
        "paths": [{"name": "a", "health": health}],
    }
    spec = {"driver": "linux", "nodes": nodes, "paths": paths}
    fabric = Fabric.model_validate({"metadata": {"name": "f"}, "spec": spec, "status": status})
    screen = io.StringIO()

    print_fabric(fabric, Console(file=screen))

    assert ["a", health, "100%"] in map(str.split, screen.getvalue().splitlines())
