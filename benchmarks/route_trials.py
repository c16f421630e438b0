"""The measurements of `bench-routes`. Each sets a job under Paceline beside the stock job."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from statistics import fmean, median, stdev

from paceline.api.policy import RemedyName
from paceline_lab.host import LabError
from route_faults import Fault, hash_flows_anew, no_good_path, pin_flows, slow_pair
from route_jobs import DDP, STEADY_DDP, Job, Lab, Workload

Figures = dict[str, float]

_WARM_UP_STEPS = 3
_STEPS = 10
_SLOW_STOCK_STEPS = 3
_NO_PATH_STEPS = 14
_OVERHEAD_STEPS = 40
_STUDENTS_T = {1: 12.71, 2: 4.30, 3: 3.18, 4: 2.78, 5: 2.57, 6: 2.45, 7: 2.36, 8: 2.31, 9: 2.26}
"""For an interval of 95%, by degrees of freedom. The last is on the safe side for any more."""


@dataclass(frozen=True)
class Stock:
    """The step times of the job without Paceline."""

    healthy_ms: float
    degraded_ms: float


@dataclass(frozen=True)
class Trial:
    stock: Stock
    repaired_ms: float
    steps_to_repair: int

    @property
    def recovered(self) -> float:
        lost_ms = self.stock.degraded_ms - self.stock.healthy_ms
        return (self.stock.degraded_ms - self.repaired_ms) / lost_ms


@dataclass(frozen=True)
class Repair:
    """A fault that strikes a healthy job, and the remedy that is meant for it."""

    figure: str
    """The pattern of its figures' names."""
    workload: Workload
    fault: Fault
    remedy: RemedyName
    turned_off: Collection[RemedyName] = ()

    def __call__(self, lab: Lab, placements: range) -> Figures:
        stock = list(_stock_steps(lab, self.workload, self.fault, placements))
        trials: list[Trial] = []
        lab.turn_off(self.turned_off)
        with lab.job(self.workload) as job:
            for placement in placements:
                if trials:
                    _start_afresh(lab, job, self.turned_off)
                job.wait_for_health()
                self.fault(job, placement)
                trials.append(_trial(job, self.remedy, stock[placement], job.current_step))
        return _worst_of(trials, self.figure)


def slow_from_start(lab: Lab, placements: range) -> Figures:
    """Each placement takes a new job."""
    stock = list(_stock_steps(lab, DDP, slow_pair, placements))
    trials = []
    lab.turn_off([])
    for placement in placements:
        with lab.job(DDP) as job:
            slow_pair(job, placement)  # only now is it known which nodes are neighbours
            if job.current_step:
                raise LabError("the job has made a step before its pair was slow")
            job.next_steps(1)
            trials.append(_trial(job, RemedyName.REORDER_RING, stock[placement], first_step=0))
    return _worst_of(trials, "from_start_{}")


def nothing_to_gain(lab: Lab, placements: range) -> Figures:
    """It takes the mean of the job's steps, so that every pause for a probe or a search counts."""
    stock_ms = [each.degraded_ms for each in _stock_steps(lab, DDP, no_good_path, placements)]
    ratios: list[float] = []
    pauses_ms: list[float] = []
    lab.turn_off([RemedyName.MULTIPATH])
    with lab.job(DDP) as job:
        for placement in placements:
            if ratios:
                _start_afresh(lab, job, [RemedyName.MULTIPATH])
            job.wait_for_health()
            no_good_path(job, placement)
            steps = job.next_steps(_NO_PATH_STEPS)
            job.tell_events()
            job.tell(f"Steps of {steps} ms, against {stock_ms[placement]:.0f} ms.")
            ratios.append(fmean(steps) / stock_ms[placement])
            pauses_ms.append(max(steps) - median(steps))
    return {"reconnect_worst_over_stock": max(ratios), "no_path_longest_pause_ms": max(pauses_ms)}


def healthy_overhead(lab: Lab, pairs: int) -> Figures:
    """Runs with and without Paceline alternate, and so does which of a pair goes first."""
    stock: list[list[float]] = []
    watched: list[list[float]] = []
    lab.turn_off([])
    pin_flows(lab.site)
    try:
        for pair in range(pairs):
            for is_stock in (True, False) if pair % 2 == 0 else (False, True):
                (stock if is_stock else watched).append(_healthy_steps(lab, is_stock))
    finally:
        hash_flows_anew(lab.site, placement=0)

    runs = list(zip(watched, stock, strict=True))
    overheads = [median(ours) / median(theirs) - 1 for ours, theirs in runs]
    overhead, margin = fmean(overheads), _margin_of_error(overheads)
    return {
        "healthy_overhead": overhead,
        "healthy_overhead_low": overhead - margin,
        "healthy_overhead_high": overhead + margin,
        "healthy_overhead_stock_ms": median(map(median, stock)),
        "start_check_ms": median(max(ours) - max(theirs) for ours, theirs in runs),
    }


def _healthy_steps(lab: Lab, is_stock: bool) -> list[float]:
    with lab.job(STEADY_DDP, stock=is_stock) as job:
        steps = job.next_steps(_OVERHEAD_STEPS)
        if not is_stock:
            job.wait_for_health()
        job.tell(f"{median(steps):.1f} ms a step, {'without' if is_stock else 'with'} Paceline.")
        return steps


def _margin_of_error(samples: list[float]) -> float:
    degrees_of_freedom = min(len(samples) - 1, max(_STUDENTS_T))
    return _STUDENTS_T[degrees_of_freedom] * stdev(samples) / math.sqrt(len(samples))


def _stock_steps(lab: Lab, workload: Workload, fault: Fault, placements: range) -> Iterator[Stock]:
    with lab.job(workload, stock=True) as job:
        job.next_steps(_WARM_UP_STEPS)
        healthy_ms = job.step_ms(_STEPS)
        for placement in placements:
            fault(job, placement)
            yield Stock(healthy_ms, job.step_ms(_SLOW_STOCK_STEPS))
            lab.heal()


def _trial(job: Job, remedy: RemedyName, stock: Stock, first_step: int) -> Trial:
    """Without the remedy that is meant, it recovers nothing, and all its steps count as slow."""
    repair = job.wait_for_repair()
    switch = repair.status.applied_at_step if repair and repair.status else None
    if repair and repair.spec.remedy is remedy and switch is not None:
        trial = Trial(stock, job.step_ms(_STEPS), switch - first_step)
    else:
        job.tell(f"{remedy} has not repaired the job.")
        trial = Trial(stock, stock.degraded_ms, job.current_step - first_step)
    job.tell(
        f"Stock steps take {stock.healthy_ms:.0f} ms, or {stock.degraded_ms:.0f} ms with the fault."
        f" After {trial.steps_to_repair} steps, these take {trial.repaired_ms:.0f} ms."
    )
    return trial


def _start_afresh(lab: Lab, job: Job, turned_off: Collection[RemedyName]) -> None:
    """Ends the fault, and has the policy withdraw its remedy. The next probe would take longer."""
    lab.heal()
    lab.turn_off(list(RemedyName))
    job.wait_for_health()
    lab.turn_off(turned_off)


def _worst_of(trials: list[Trial], figure: str) -> Figures:
    worst = min(trials, key=lambda trial: trial.recovered)
    figures = {
        "recovered": worst.recovered,
        "healthy_ms": worst.stock.healthy_ms,
        "degraded_ms": worst.stock.degraded_ms,
        "repaired_ms": worst.repaired_ms,
        "steps_to_repair": max(trial.steps_to_repair for trial in trials),
    }
    return {figure.format(name): value for name, value in figures.items()}
