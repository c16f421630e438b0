"""The demo: a fault comes and goes under a running job."""

from rich.console import Console

from paceline_lab.demo.bad_spine import play_bad_spine
from paceline_lab.demo.local import local_testbed
from paceline_lab.demo.on_cluster import cluster_testbed
from paceline_lab.demo.scenario import play
from paceline_lab.demo.script import PATHS
from paceline_lab.demo.summary import Summary, summarize
from paceline_lab.demo.view import View


def run_demo(console: Console, scenario: str, *, local: bool) -> Summary:
    if scenario == "paths":
        view = View(console, PATHS)
        with cluster_testbed(view) as cluster, view.live():
            run = play_bad_spine(cluster, view)
    else:
        view = View(console)
        with (local_testbed if local else cluster_testbed)(view) as testbed, view.live():
            run = play(testbed, view)
    summary = summarize(run)
    view.conclude(summary)
    return summary
