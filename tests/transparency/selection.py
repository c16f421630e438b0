"""Chooses the short run: a few cheap programs that between them hold every part and remedy."""

from functools import cache

from transparency import programs
from transparency.grounds import may_decline
from transparency.programs import SETTLE, STATEFUL_LAYERS, SUMMING_IN_ANOTHER_ORDER, draw

_CANDIDATES = 4000

RECOMPILED = "tensor parallelism, compiled again"
JOINED = "join with unused parameters, under a route"
PICKLED = "a process group, pickled"
MEETINGS = {
    PICKLED,
    RECOMPILED,
    JOINED,
    "join with all parameters used",
    "a deterministic job, sent another order of sums",
    "recomputed state, sent another order of passes",
    "DDP under ReorderRing",
    "a pipeline under Reconnect",
    "a communication hook under a route",
    "compiled collectives under a route",
    "FSDP2 infers under Multipath",
    "small gradients under InNetworkReduction",
    "retry under ReplanPipeline",
    "retry under RebalanceBatch",
    "join under RebalanceBatch",
    "reinitialize under Multipath",
    "check_growth after probe",
    "ReplanPipeline alone",
}
"""Parts that have done harm together, and not apart."""


@cache
def short_run(device):
    """The greedy cover: again and again, the program that adds the most for its cost."""
    candidates = [draw(seed, device) for seed in range(_CANDIDATES)]
    held = [parts_of(program) for program in candidates]
    missing, chosen = set().union(*held), []
    while missing:
        best = max(candidates, key=lambda each: len(held[each.seed] & missing) / _cost(each))
        missing -= held[best.seed]
        chosen.append(best)
    return chosen


def parts_of(program):
    """A remedy counts only where the program gives no grounds to decline it."""
    if program.parallelism == "none":  # with one rank, no other part is put to the test
        return {"parallelism=none"}
    options = program.options()
    parts = {f"{name}={options[name]}" for name in options.keys() - {"seed", "mesh"}}
    parts |= {action.name for action in program.actions}
    in_force, requested = (), ()
    for index, action in enumerate(program.actions):
        if action.name == "direct":
            in_force, requested = (), () if may_decline(program, index) else action.remedies
        elif action == SETTLE:
            in_force = requested
            parts.update(in_force)
        else:
            if set(in_force) - {programs.PROBE, programs.CHECKPOINT}:
                parts.add(f"{action.name} under a lasting remedy")
                parts.add(f"{program.parallelism} under a lasting remedy")
            parts.update(_meetings(program, action.name, in_force))
    return parts | set(_meetings_throughout(program))


def _meetings(program, event, in_force):
    yield from MEETINGS & {f"{event} under {remedy}" for remedy in in_force}
    if event == "join" and not program.unused_parameters:
        yield "join with all parameters used"
    elif event == "join" and {programs.REORDER, programs.MULTIPATH} & set(in_force):
        yield JOINED
    if program.parallelism == "ddp" and programs.REORDER in in_force:
        yield "DDP under ReorderRing"
    if program.uses("pipeline") and programs.RECONNECT in in_force:
        yield "a pipeline under Reconnect"
    is_rerouted = {programs.REORDER, programs.MULTIPATH} & set(in_force)
    if program.communication_hook and is_rerouted:
        yield "a communication hook under a route"
    if program.uses("tp") and program.compiled and is_rerouted:
        yield "compiled collectives under a route"
    if event == "infer" and program.uses("fsdp2") and programs.MULTIPATH in in_force:
        yield "FSDP2 infers under Multipath"
    if event == "replay_graph" and programs.MULTIPATH in in_force:
        yield "replay_graph under Multipath"
    if program.layers == "layer scale" and programs.REDUCE in in_force:
        yield "small gradients under InNetworkReduction"
    if in_force == (programs.REPLAN,):
        yield "ReplanPipeline alone"


def _meetings_throughout(program):
    if program.does("copy"):
        yield PICKLED
    if program.parallelism == "tp" and program.compiled and program.does("change_shape"):
        yield RECOMPILED
    is_resummed = any(map(program.is_sent, SUMMING_IN_ANOTHER_ORDER))
    if program.deterministic and is_resummed and program.mesh.replicas > 2:
        yield "a deterministic job, sent another order of sums"
    has_recomputed_state = (
        program.activation_checkpointing and program.layers in STATEFUL_LAYERS[:2]
    )
    if has_recomputed_state and program.is_sent(programs.REPLAN) and program.schedule == "1F1B":
        yield "recomputed state, sent another order of passes"
    if program.does("check_growth") and programs.PROBE in program.actions[-6].remedies:
        yield "check_growth after probe"


def _cost(program):
    """Roughly, in seconds of CPU."""
    seconds = 2 + 0.05 * len(program.actions)
    if program.compiles:
        seconds += 6
    if program.width > 8:
        seconds += 0.1 * len(program.actions)
    return program.ranks * seconds
