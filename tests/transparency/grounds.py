"""When a program gives Paceline grounds to decline a directive. It must follow all others."""

from transparency import programs
from transparency.programs import SETTLE, STATEFUL_LAYERS, SUMMING_IN_ANOTHER_ORDER


def may_decline(program, index):
    """Of the `direct` action at that index."""
    actions = program.actions
    until_settled = [action.name for action in actions[: actions.index(SETTLE, index)]]
    if "replay_graph" in until_settled and programs.CHECKPOINT not in actions[index].remedies:
        return True  # the graph holds the collectives as they were when it was captured
    meanwhile = set(until_settled[index:])
    if meanwhile & {"join", "reinitialize"}:
        return True
    return any(_has_grounds(program, remedy, index) for remedy in actions[index].remedies)


def _has_grounds(program, remedy, index):
    if program.deterministic and remedy in SUMMING_IN_ANOTHER_ORDER:
        return True
    if program.schedule == "GPipe" and remedy in (programs.REPLAN, programs.DELEGATE):
        return True  # its loop takes no other order
    earlier = {action.name for action in program.actions[:index]}
    match remedy:
        case programs.REPLAN:
            is_delegated = programs.DELEGATE in program.actions[index].remedies
            gains_nothing = program.device == "cuda" and not is_delegated
            return gains_nothing or _order_may_matter(program)
        case programs.REBALANCE:
            return "join" in earlier
    return False


def _order_may_matter(program):
    has_several_stages = len(program.placement) > program.mesh.pipeline
    runs_elsewhere = has_several_stages or program.activation_checkpointing
    return program.layers in STATEFUL_LAYERS and runs_elsewhere
