"""The scenario of paths: the busiest of four spines loses most of its rate, and gets it back."""

import time

import yaml

from paceline.api.diagnosis import Health
from paceline_lab import paths
from paceline_lab.cluster import faults, routes
from paceline_lab.cluster.topology import SPINES
from paceline_lab.demo.on_cluster import ClusterTestbed
from paceline_lab.demo.run import Run
from paceline_lab.demo.scenario import Audience
from paceline_lab.demo.script import PATHS
from paceline_lab.demo.view import View

SPINE_MEGABITS, SLOW_MEGABITS = 200, 20
_HOLD_SECONDS = 3


def play_bad_spine(testbed: ClusterTestbed, view: View) -> Run:
    site, run = testbed.site, Run(testbed.hosts, script=PATHS)
    audience = Audience(testbed, view, run)
    view.tell(f"Limiting the spines' ports to {SPINE_MEGABITS} Mbit/s, and applying the Fabric.")
    for spine in SPINES:
        faults.throttle_spine(site, spine, SPINE_MEGABITS)
    fabric = yaml.safe_load((paths.FABRIC_EXAMPLES / "linux.yaml").read_text())
    fabric["spec"]["limits"]["holdSeconds"] = _HOLD_SECONDS
    site.kubectl.apply(fabric)
    audience.watch_steps(1)
    before = routes.forwarded_bytes(site)
    audience.watch_steps(20)

    spine = routes.busiest_spine(site, before)
    view.tell_fault(f"Cutting {spine.name} to {SLOW_MEGABITS} Mbit/s. Paceline is not told.")
    run.fault_started_at, run.fault_began_in = time.monotonic(), run.current_step
    run.bad_spine = spine.name
    faults.throttle_spine(site, spine, SLOW_MEGABITS)

    def drained() -> bool:
        audience.watch_steps(1)
        return not any(routes.shares(site, spine))

    audience.watch_until("the spine is drained", drained)
    run.rerouted_from = run.current_step
    audience.watch_job_become(Health.MITIGATED)

    view.tell_fault(f"Giving {spine.name} its rate back.")
    run.fault_ended_in = run.current_step
    faults.throttle_spine(site, spine, SPINE_MEGABITS)
    audience.watch_until("the spine is in use again", lambda: not run.job.status.remedy)
    audience.watch_steps(5)
    return run
