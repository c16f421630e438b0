"""`paceline-lab`."""

import re
import shlex
import signal
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from paceline_lab import paths
from paceline_lab.cluster import faults, outages, startup
from paceline_lab.cluster.aggregator import start_aggregator
from paceline_lab.cluster.node import PLAIN_RUNTIME, load_image
from paceline_lab.cluster.site import Site
from paceline_lab.cluster.topology import NODES, SPINES, Spine
from paceline_lab.host import LabError
from paceline_lab.install import NAMESPACE
from paceline_lab.janitor import Janitor
from paceline_lab.ledger import Ledger
from paceline_lab.tools import fetch_tools

_MAX_DELAY_MS = 10_000


class ScenarioName(StrEnum):
    PIPELINE = "pipeline"
    TORCHTITAN = "torchtitan"
    PATHS = "paths"
    REDUCTION = "reduction"
    GPU = "gpu"
    MULTIPATH = "multipath"


app = typer.Typer(
    help="A real Kubernetes cluster on this machine, with faults to order.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
fault = typer.Typer(help="Break something in the lab that is up.", no_args_is_help=True)
app.add_typer(fault, name="fault")


@app.command()
def up(
    leaves: Annotated[
        bool, typer.Option("--leaves", help="Put the nodes behind two leaves, routed by FRR.")
    ] = False,
) -> None:
    """Start a cluster and leave it running. Use as: eval "$(paceline-lab up)"."""
    site = Site(paths.lab_folder())
    startup.prepare_host(site.folder)
    tools = fetch_tools(_say)
    Ledger.create(site.folder)
    with Janitor(site.folder) as janitor:
        _say(f"Starting {len(NODES)} nodes and {len(SPINES)} spines in {site.folder}")
        startup.start_cluster(site, leaves=leaves)
        janitor.dismiss()
    typer.echo(f"export KUBECONFIG={shlex.quote(str(site.kubectl.kubeconfig))}")
    typer.echo(f'export PATH={shlex.quote(str(tools.clients))}:"$PATH"')
    _say(
        "The lab is up. With those two variables set, go on with:\n"
        f"  helm install paceline {paths.CHART} -n {NAMESPACE} --create-namespace --wait\n"
        f"  kubectl apply -k {paths.EXAMPLE}\n"
        "  paceline-lab fault delay node-3 node-4 60ms\n"
        "  paceline-lab down"
    )
    if leaves:
        _say(f"The files of the frr driver's Secret are in {site.switch_access}")


@app.command()
def down() -> None:
    """Stop the cluster and remove everything that it made."""
    folder = paths.lab_folder()
    if Ledger(folder).exists:
        with Janitor(folder):
            _say(f"Removing the lab in {folder}")
    else:
        _say(f"No lab is up in {folder}.")


@app.command()
def demo(
    scenario: Annotated[
        ScenarioName,
        typer.Option(help="A slow link, alone or under torchtitan; a slow spine, fabric or GPU."),
    ] = ScenarioName.PIPELINE,
    local: Annotated[
        bool, typer.Option("--local", help="Four processes and no cluster. Needs no root.")
    ] = False,
    summary: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Also write the figures here, as JSON.")
    ] = None,
) -> None:
    """Watch a fault being found and repaired. It starts and removes a lab of its own."""
    from paceline_lab.demo import run_demo

    if summary and not summary.resolve().parent.is_dir():
        raise typer.BadParameter(f"there is no folder {summary.parent}", param_hint="--summary")
    if scenario is not ScenarioName.PIPELINE and (
        reason := "--local has none" * local or startup.lack_of_privilege()
    ):
        raise LabError(f"the {scenario} scenario needs a cluster, and {reason}.")
    if not local and (reason := startup.lack_of_privilege()):
        _say(f"No cluster this time: {reason}. Running `paceline-lab demo --local`.")
        local = True
    figures = run_demo(Console(highlight=False), scenario, local=local)
    if summary:
        summary.write_text(figures.to_json())


@app.command()
def aggregator() -> None:
    """Start an aggregator inside spine-1, with the key of the chart that is installed."""
    start_aggregator(_running_site())
    _say(f"It is up. Offer it with: kubectl apply -f {paths.FABRIC_EXAMPLES / 'aggregator.yaml'}")


@app.command()
def load(
    archive: Annotated[
        Path, typer.Argument(exists=True, dir_okay=False, help="As `docker save` writes.")
    ],
) -> None:
    """Put a real image on every node."""
    load_image(_running_site(), archive)
    _say(f"It is loaded. Give its pods `runtimeClassName: {PLAIN_RUNTIME}`, or the host hides it.")


@app.command()
def tools() -> None:
    """Fetch the cluster's programs now. `up` and `demo` do it when they need to."""
    fetch_tools(_say)


def _milliseconds(text: str) -> float:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(ms|s)?", text)
    ms = float(match[1]) * (1000 if match[2] == "s" else 1) if match else None
    if ms is None or ms > _MAX_DELAY_MS:
        raise typer.BadParameter(f"give a time from 0 to {_MAX_DELAY_MS} ms, as 60ms or 0.5s")
    return ms


@fault.command()
def delay(
    node: Annotated[str, typer.Argument(help="One end, as node-3.")],
    other_node: Annotated[str, typer.Argument(help="The other end.")],
    time: Annotated[
        float, typer.Argument(parser=_milliseconds, metavar="TIME", help="As 60ms; 0 ends it.")
    ],
    spine: Annotated[
        list[int] | None, typer.Option(min=1, max=len(SPINES), help="Only through this spine.")
    ] = None,
) -> None:
    """Delay the packets between two nodes, in each direction."""
    faults.delay(_running_site(), node, other_node, time, map(Spine, spine) if spine else SPINES)
    _say(f"Packets between {node} and {other_node} now take {time:g} ms longer each way.")


@fault.command()
def throttle(
    node: Annotated[str, typer.Argument(help="As node-2.")],
    megabits: Annotated[
        float, typer.Argument(min=0.1, max=100_000, help="A second, on each link.")
    ],
    spine: Annotated[
        list[int] | None, typer.Option(min=1, max=len(SPINES), help="Only towards this spine.")
    ] = None,
) -> None:
    """Limit the rate at which a node sends into the fabric."""
    spines = list(map(Spine, spine)) if spine else SPINES
    faults.throttle(_running_site(), faults.node_named(node), megabits, spines)
    _say(f"{node} now sends at most {megabits:g} Mbit/s to {', '.join(s.name for s in spines)}.")


@fault.command()
def uplink(
    node: Annotated[str, typer.Argument(help="As node-2.")],
    spine: Annotated[int, typer.Argument(min=1, max=len(SPINES), help="The spine's number.")],
    megabits: Annotated[float, typer.Argument(min=0.1, max=100_000, help="A second, each way.")],
) -> None:
    """Limit one node's link to one spine, in each direction."""
    faults.throttle_uplink(_running_site(), faults.node_named(node), Spine(spine), megabits)
    _say(f"{node} and {Spine(spine).name} now exchange at most {megabits:g} Mbit/s.")


@fault.command()
def pair(
    node: Annotated[str, typer.Argument(help="One end, as node-3.")],
    other_node: Annotated[str, typer.Argument(help="The other end.")],
    megabits: Annotated[
        float, typer.Argument(min=0.1, max=100_000, help="A second, through each spine.")
    ],
) -> None:
    """Limit the rate between two nodes' pods, in each direction."""
    faults.throttle_pair(
        _running_site(), faults.node_named(node), faults.node_named(other_node), megabits
    )
    _say(f"{node} and {other_node} now exchange at most {megabits:g} Mbit/s through each spine.")


@fault.command()
def links(
    megabits: Annotated[float, typer.Argument(min=0.1, max=100_000, help="A second, each way.")],
) -> None:
    """Limit every link of the fabric."""
    faults.throttle_links(_running_site(), megabits)
    _say(f"Every link now carries at most {megabits:g} Mbit/s each way.")


@fault.command("spine")
def bad_spine(
    number: Annotated[int, typer.Argument(min=1, max=len(SPINES), help="The spine's number.")],
    megabits: Annotated[
        float | None, typer.Option(min=0.1, max=100_000, help="A second, on each of its ports.")
    ] = None,
    delay: Annotated[
        float | None, typer.Option(parser=_milliseconds, metavar="TIME", help="Each way, as 20ms.")
    ] = None,
    loss: Annotated[float, typer.Option(min=0, max=100, help="The percentage dropped.")] = 0,
    marks: Annotated[float, typer.Option(min=0, max=100, help="The percentage ECN-marked.")] = 0,
    dead: Annotated[bool, typer.Option("--dead", help="Drop all, with its links up.")] = False,
) -> None:
    """Spoil a spine. Its loss and marks are set anew each time; its rate and delay if given."""
    site, spine = _running_site(), Spine(number)
    if megabits is not None:
        faults.throttle_spine(site, spine, megabits)
    if delay is not None:
        faults.delay_spine(site, spine, delay)
    faults.spoil(site, spine, loss=100 if dead else loss, marks=marks)
    _say(f"The faults of {spine.name} are set.")


@fault.command()
def link_down(
    node: Annotated[str, typer.Argument(help="As node-2.")],
    spine: Annotated[int, typer.Argument(min=1, max=len(SPINES), help="The spine's number.")],
) -> None:
    """Take down a node's interface to one spine."""
    faults.cut(_running_site(), faults.node_named(node), Spine(spine))
    _say(f"The interface {Spine(spine).name} of {node} is down.")


@fault.command()
def slow_stage(
    node: Annotated[str, typer.Argument(help="As node-2.")],
    factor: Annotated[float, typer.Argument(min=1, max=100, help="1.5 is half as long again.")],
) -> None:
    """Make an example job's rank on a node compute more slowly."""
    name = faults.node_named(node).name
    if not (pods := faults.slow_stage(_running_site().kubectl, name, factor)):
        raise LabError(f"no pod of an example job is running on {name}")
    _say(f"Each operation of {', '.join(pods)} now takes {factor:g} times as long.")


@fault.command()
def lose_node(node: Annotated[str, typer.Argument(help="As node-2.")]) -> None:
    """Cut a node off from everything. Its pods run on."""
    outages.isolate(_running_site(), faults.node_named(node))
    _say(f"Nothing reaches or leaves {node}.")


@fault.command()
def api_server() -> None:
    """Kill the API server. `clear` starts it again."""
    outages.kill_api_server(_running_site())
    _say("The API server is down.")


@fault.command()
def clear() -> None:
    """End every fault."""
    site = _running_site()
    outages.restart_api_server(site)
    outages.rejoin_all(site)
    faults.clear_delays(site)
    faults.clear_throttles(site)
    faults.clear_cuts(site)
    for spine in SPINES:
        faults.spoil(site, spine)
    faults.slow_stage(site.kubectl, None, 1)
    _say("All faults are cleared.")


def _running_site() -> Site:
    site = Site(paths.lab_folder())
    if not site.ledger.in_use:
        raise LabError(f"no lab is up in {site.folder}. Start one with `paceline-lab up`.")
    return site


def _say(message: str) -> None:
    typer.echo(message, err=True)


def main() -> None:
    # SIGINT too: a program started in the background inherits it as ignored.
    for stop in signal.SIGINT, signal.SIGTERM:
        signal.signal(stop, signal.default_int_handler)
    try:
        if sys.platform != "linux":
            raise LabError("the lab runs only on Linux")
        app(prog_name="paceline-lab")
    except (LabError, OSError) as error:
        sys.exit(f"error: {error}")
