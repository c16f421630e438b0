"""The scenario of reduction: every link is capped, so that no other path can help."""

import time

from paceline.api.diagnosis import Health
from paceline_lab import paths
from paceline_lab.cluster import faults
from paceline_lab.cluster.aggregator import start_aggregator
from paceline_lab.demo.on_cluster import ClusterTestbed
from paceline_lab.demo.run import Run
from paceline_lab.demo.scenario import Audience
from paceline_lab.demo.script import REDUCTION, SLOW_FABRIC_MEGABITS
from paceline_lab.demo.view import View

_STEPS_TO_WATCH = 12


def play_slow_fabric(testbed: ClusterTestbed, view: View) -> Run:
    site, run = testbed.site, Run(testbed.hosts, script=REDUCTION)
    audience = Audience(testbed, view, run)
    view.tell("Starting a software aggregator inside spine-1, and applying the Fabric.")
    start_aggregator(site)
    site.kubectl("apply", "--filename", paths.FABRIC_EXAMPLES / "aggregator.yaml")
    audience.watch_job_become(Health.HEALTHY)

    view.tell_fault(f"Capping every link at {SLOW_FABRIC_MEGABITS} Mbit/s. Paceline is not told.")
    run.fault_started_at, run.fault_began_in = time.monotonic(), run.current_step
    faults.throttle_links(site, SLOW_FABRIC_MEGABITS)
    audience.watch_job_become(Health.MITIGATED)
    audience.watch_steps(_STEPS_TO_WATCH)

    view.tell_fault("Lifting the caps.")
    run.fault_ended_in = run.current_step
    faults.clear_throttles(site)
    audience.watch_until("the job is back on the ring", lambda: not run.job.status.remedy)
    audience.watch_job_become(Health.HEALTHY)
    return run
