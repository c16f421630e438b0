"""The scenario of a slow GPU: its peers take over samples, and its node is remembered."""

import sys
import time
from pathlib import Path

from paceline.api.diagnosis import Health
from paceline_lab.cluster import faults
from paceline_lab.demo.on_cluster import ClusterTestbed
from paceline_lab.demo.run import Run
from paceline_lab.demo.scenario import Audience
from paceline_lab.demo.script import GPU, SLOW_GPU_POD
from paceline_lab.demo.view import View
from paceline_lab.host import run as run_command

_STEPS_TO_WATCH = 12


def play_slow_gpu(testbed: ClusterTestbed, view: View) -> Run:
    kubectl, run = testbed.site.kubectl, Run(testbed.hosts, script=GPU)
    audience, node = Audience(testbed, view, run), testbed.hosts[SLOW_GPU_POD]
    audience.watch_job_become(Health.HEALTHY)

    view.tell_fault(f"Halving the speed of {node}'s GPU. Paceline is not told.")
    faults.slow_stage(kubectl, node, 2)
    audience.watch_steps(0)
    run.fault_started_at, run.fault_began_in = time.monotonic(), run.current_step
    audience.watch_job_become(Health.MITIGATED)
    audience.watch_steps(_STEPS_TO_WATCH)

    view.tell_fault("Restoring its speed.")
    run.fault_ended_in = run.current_step
    faults.slow_stage(kubectl, node, 1)
    audience.watch_job_become(Health.HEALTHY)
    view.tell("The node's record outlives the job. This is `paceline nodes`:")
    command = (
        Path(sys.executable).with_name("paceline"),
        "nodes",
        f"--kubeconfig={kubectl.kubeconfig}",
    )
    view.quote(run_command(*command, env=kubectl.environment | {"COLUMNS": str(view.width)}))
    return run
