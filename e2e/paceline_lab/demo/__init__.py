"""The demo: a fault comes and goes under a running job."""

from rich.console import Console

from paceline_lab.demo.bad_spine import play_bad_spine, play_multipath
from paceline_lab.demo.local import local_testbed
from paceline_lab.demo.on_cluster import cluster_testbed
from paceline_lab.demo.scenario import play
from paceline_lab.demo.script import GPU, MULTIPATH, PATHS, PIPELINE, REDUCTION, TORCHTITAN
from paceline_lab.demo.slow_fabric import play_slow_fabric
from paceline_lab.demo.slow_gpu import play_slow_gpu
from paceline_lab.demo.summary import Summary, summarize
from paceline_lab.demo.view import View

_CLUSTER_ONLY = {
    "paths": (PATHS, play_bad_spine),
    "reduction": (REDUCTION, play_slow_fabric),
    "multipath": (MULTIPATH, play_multipath),
    "gpu": (GPU, play_slow_gpu),
}


def run_demo(console: Console, scenario: str, *, local: bool) -> Summary:
    if scenario in _CLUSTER_ONLY:
        script, play_on = _CLUSTER_ONLY[scenario]
        view = View(console, script)
        with cluster_testbed(view) as cluster, view.live():
            run = play_on(cluster, view)
    else:
        view = View(console, TORCHTITAN if scenario == "torchtitan" else PIPELINE)
        with (local_testbed if local else cluster_testbed)(view) as testbed, view.live():
            run = play(testbed, view)
    summary = summarize(run)
    view.conclude(summary)
    return summary
