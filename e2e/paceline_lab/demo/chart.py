"""The demo's live panel: the job or its spines, a bar for each step, and the job's status."""

from collections.abc import Sequence

from rich.console import Group, RenderableType
from rich.panel import Panel
from rich.text import Text

from paceline.api.diagnosis import Health
from paceline.detect.pipeline.baseline import WARM_UP_STEPS
from paceline_lab.cluster.topology import SPINES
from paceline_lab.demo.run import DELAY_MS, STAGES, Run, Step
from paceline_lab.demo.script import (
    GPU,
    MULTIPATH,
    PATHS,
    PIPELINE,
    REDUCTION,
    SLOW_FABRIC_MEGABITS,
    SLOW_GPU_POD,
    TORCHTITAN,
)

_ROWS = 8
_EIGHTHS = " ▁▂▃▄▅▆▇█"
_AXIS_WIDTH = 9
_FRAME_WIDTH = 4
_STYLE = {
    Health.HEALTHY: "green",
    Health.DEGRADED: "red",
    Health.MITIGATED: "cyan",
    Health.UNKNOWN: "dim",
}


def panel(run: Run, width: int) -> RenderableType:
    room = max(1, width - _FRAME_WIDTH - _AXIS_WIDTH)
    steps = [step for step in run.steps if step.number >= WARM_UP_STEPS][-room:]
    wiring = {
        PIPELINE: _pipeline,
        TORCHTITAN: _replicas,
        PATHS: _spines,
        MULTIPATH: _spines,
        REDUCTION: _links,
        GPU: _gpus,
    }
    lines = wiring[run.script](run), Text(), *_bars(run, steps), Text(), _status(run)
    return Panel(Group(*lines), title="Step time", title_align="left", border_style="dim")


def _pipeline(run: Run, pods: Sequence[int] = range(STAGES)) -> Text:
    line = Text()
    for pod in pods:
        if pod == run.script.slow_link[1] and run.fault_is_on:
            line.append(f" ╌╌ +{DELAY_MS} ms ╌╌ ", "bold red")
        elif pod != pods[0]:
            line.append(" ── ", "dim")
        line.append(run.hosts[pod], "bold")
    return line


def _replicas(run: Run) -> Text:
    return Text("      ").join([_pipeline(run, (0, 2)), _pipeline(run, (1, 3))])


def _spines(run: Run) -> Text:
    line = Text()
    for spine in SPINES:
        if spine.name == run.bad_spine and run.fault_is_on:
            line.append(
                f"{spine.name} (slow{', drained' * bool(run.rerouted_from)})   ", "bold red"
            )
        else:
            line.append(f"{spine.name}   ", "bold")
    return line


def _links(run: Run) -> Text:
    way = " ⇄ aggregator" if run.job.status.remedy else ", in a ring"
    cap = f"   every link at {SLOW_FABRIC_MEGABITS} Mbit/s" * run.fault_is_on
    return Text.assemble(("  ".join(run.hosts) + way, "bold"), (cap, "bold red"))


def _gpus(run: Run) -> Text:
    slow = run.hosts[SLOW_GPU_POD] if run.fault_is_on else None
    names = ((f"{h} (half speed)", "bold red") if h == slow else (h, "bold") for h in run.hosts)
    return Text("   ").join(Text(*name) for name in names)


def _bars(run: Run, steps: list[Step]) -> list[Text]:
    """The axis starts at zero, so that heights can be compared."""
    row_ms = 50 * max(1, -(-max((step.ms for step in steps), default=0) // (50 * _ROWS)))
    styles = [_STYLE[_condition(run, step)] for step in steps]
    rows = []
    for row in reversed(range(_ROWS)):
        label = f"{(row + 1) * row_ms:.0f} ms" if row % 2 else ""
        line = Text.assemble((f"{label:>{_AXIS_WIDTH - 2}} │", "dim"))
        for step, style in zip(steps, styles, strict=True):
            filled = min(1.0, max(0.0, step.ms / row_ms - row))
            line.append(_EIGHTHS[round(filled * 8)], style)
        rows.append(line)
    legend = Text.assemble(
        " " * _AXIS_WIDTH,
        ("■ healthy   ", _STYLE[Health.HEALTHY]),
        (f"■ {run.script.trouble}   ", _STYLE[Health.DEGRADED]),
        (f"■ {run.script.repair}", _STYLE[Health.MITIGATED]),
    )
    return [*rows, legend]


def _condition(run: Run, step: Step) -> Health:
    began, ended = run.fault_began_in, run.fault_ended_in
    if began is None or step.number < began or (ended is not None and step.number >= ended):
        return Health.HEALTHY
    repaired = any(switch <= step.number for switch in run.switches)
    return Health.MITIGATED if repaired else Health.DEGRADED


def _status(run: Run) -> Text:
    if not run.steps:
        return Text("Waiting for the first step.", "dim")
    step, status = run.steps[-1], run.job.status
    return Text.assemble(
        f"step {step.number}   {step.ms:.0f} ms   loss {step.loss:.3f}   health ",
        (status.health, f"bold {_STYLE[status.health]}"),
        f"   remedy {status.remedy or 'none'}",
    )
