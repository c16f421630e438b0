"""Two scenarios in which the busiest of four spines loses most of its rate, and gets it back."""

import time

import yaml

from paceline.api.diagnosis import Health
from paceline_lab import paths
from paceline_lab.cluster import faults, routes
from paceline_lab.demo.on_cluster import ClusterTestbed
from paceline_lab.demo.run import Run
from paceline_lab.demo.scenario import Audience
from paceline_lab.demo.script import MULTIPATH, PATHS, SLOW_MEGABITS, SPINE_MEGABITS
from paceline_lab.demo.view import View

_HOLD_SECONDS = 3


def play_bad_spine(testbed: ClusterTestbed, view: View) -> Run:
    site, run = testbed.site, Run(testbed.hosts, script=PATHS)
    audience = Audience(testbed, view, run)
    view.tell("Applying the Fabric.")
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


def play_multipath(testbed: ClusterTestbed, view: View) -> Run:
    """There is no Fabric, so Paceline can touch no route."""
    site, run = testbed.site, Run(testbed.hosts, script=MULTIPATH)
    audience = Audience(testbed, view, run)
    before = routes.forwarded_bytes(site)
    audience.watch_job_become(Health.HEALTHY)

    spine = routes.busiest_spine(site, before)
    view.tell_fault(f"Cutting {spine.name} to {SLOW_MEGABITS} Mbit/s. Paceline is not told.")
    run.fault_started_at, run.fault_began_in = time.monotonic(), run.current_step
    run.bad_spine = spine.name
    faults.throttle_spine(site, spine, SLOW_MEGABITS)
    audience.watch_job_become(Health.MITIGATED)

    view.tell_fault(f"Giving {spine.name} its rate back.")
    run.fault_ended_in = run.current_step
    faults.throttle_spine(site, spine, SPINE_MEGABITS)
    audience.watch_job_become(Health.HEALTHY)
    return run
