"""The demo: a slow link comes and goes under a running job."""

from rich.console import Console

from paceline_lab.demo.local import local_testbed
from paceline_lab.demo.on_cluster import cluster_testbed
from paceline_lab.demo.scenario import play
from paceline_lab.demo.summary import Summary, summarize
from paceline_lab.demo.view import View


def run_demo(console: Console, *, local: bool) -> Summary:
    view = View(console)
    with (local_testbed if local else cluster_testbed)(view) as testbed, view.live():
        run = play(testbed, view)
    summary = summarize(run)
    view.conclude(summary)
    return summary
