"""Training programs as plain data, and how one is drawn from a seed."""

import random
from dataclasses import dataclass, fields
from typing import NamedTuple

MICROBATCHES = 4

REPLAN, DELEGATE = "ReplanPipeline", "delegation"
REORDER, MULTIPATH, PROBE = "ReorderRing", "Multipath", "probe"
REBALANCE, REDUCE = "RebalanceBatch", "InNetworkReduction"
RECONNECT, CHECKPOINT = "Reconnect", "checkpoint request"
REMEDIES = REPLAN, DELEGATE, REORDER, MULTIPATH, PROBE, REBALANCE, REDUCE, RECONNECT, CHECKPOINT
SUMMING_IN_ANOTHER_ORDER = {REORDER, MULTIPATH, REBALANCE, REDUCE}


class Mesh(NamedTuple):
    """How many ranks lie along each dimension."""

    pipeline: int = 1
    replicas: int = 1
    shards: int = 1
    tensor: int = 1


MESHES = {
    "none": [Mesh()],
    "ddp": [Mesh(replicas=2), Mesh(replicas=3), Mesh(replicas=4), Mesh(replicas=4)],
    "fsdp2": [Mesh(shards=2), Mesh(shards=4)],
    "hsdp": [Mesh(replicas=2, shards=2)],
    "fsdp1": [Mesh(shards=2), Mesh(shards=4)],
    "tp": [Mesh(tensor=2), Mesh(tensor=2), Mesh(tensor=4)],
    "fsdp2+tp": [Mesh(shards=2, tensor=2)],
    "pipeline": [Mesh(pipeline=2), Mesh(pipeline=3)],
    "pipeline+ddp": [Mesh(pipeline=2, replicas=2)],
    "pipeline+fsdp2": [Mesh(pipeline=2, shards=2)],
    "pipeline+tp": [Mesh(pipeline=2, tensor=2)],
}
_WEIGHTS = {"ddp": 6, "pipeline": 4, "fsdp2": 2, "tp": 2}
"""The others have 1."""

SCHEDULES = "1F1B", "1F1B", "Interleaved1F1B", "Interleaved1F1B", "ZBVZeroBubble", "GPipe"
STATEFUL_LAYERS = "batch norm", "spectral norm", "dropout", "own generator"
ENDINGS = {"destroy": 0, "return": 0, "sys.exit": 3, "raise": 1, "SIGTERM": 143}
"""With the exit status of each."""


class Action(NamedTuple):
    """One thing that all ranks do. `rank.Script` has a method of each name."""

    name: str
    remedies: tuple[str, ...] = ()
    """For `direct`: all that are to be in force from now on."""

    def __str__(self):
        if self.name == "direct":
            return f"direct({', '.join(self.remedies)})"
        return self.name


TRAIN, SETTLE, WITHDRAW = Action("train"), Action("settle"), Action("direct")


@dataclass(kw_only=True)
class Program:
    seed: int
    device: str
    parallelism: str
    mesh: Mesh
    schedule: str = ""
    layers: str = "plain"
    width: int = 8
    dtype: str = "float64"
    compiled: str = ""
    """`blocks` with fullgraph, or the whole `model` with its wrapper."""
    optimizer: str = "SGD"
    activation_checkpointing: bool = False
    accumulates: bool = False
    balanced: bool = False
    unused_parameters: bool = False
    communication_hook: bool = False
    deterministic: bool = False
    second_optimizer: bool = False
    """Rank 0 alone has it."""
    steps_before_init: bool = False
    ending: str = "destroy"
    actions: tuple[Action, ...] = ()

    @property
    def ranks(self):
        return self.mesh.pipeline * self.mesh.replicas * self.mesh.shards * self.mesh.tensor

    @property
    def placement(self):
        """The pipeline's rank for each stage."""
        ranks = list(range(self.mesh.pipeline))
        if self.schedule == "ZBVZeroBubble":
            return ranks + ranks[::-1]
        return ranks * 2 if self.schedule == "Interleaved1F1B" else ranks

    @property
    def compiles(self):
        return bool(self.compiled) or self.optimizer == "own, compiled"

    def uses(self, parallelism):
        return parallelism in self.parallelism.split("+")

    def does(self, name):
        return any(action.name == name for action in self.actions)

    def is_sent(self, remedy):
        return any(remedy in action.remedies for action in self.actions)

    def options(self):
        """Those that are not at their defaults, by name."""
        values = ((field, getattr(self, field.name)) for field in fields(self))
        chosen = {field.name: value for field, value in values if value != field.default}
        chosen.pop("actions", None)
        return chosen

    def __str__(self):
        options = (f"{name}={value}" for name, value in self.options().items())
        actions = (f"{index}:{action}" for index, action in enumerate(self.actions))
        return f"{', '.join(options)}\n{' '.join(actions)}"


def draw(seed, device="cpu"):
    dice = random.Random(seed)
    (parallelism,) = dice.choices(list(MESHES), [_WEIGHTS.get(name, 1) for name in MESHES])
    mesh = dice.choice(MESHES[parallelism])
    program = Program(seed=seed, device=device, parallelism=parallelism, mesh=mesh)
    _draw_options(program, dice)
    program.actions = tuple(_draw_actions(program, dice))
    if program.is_sent(REDUCE):
        program.dtype = "float32"  # aggregators leave float64 to the ring
    return program


def _draw_options(program, dice):
    """Only what stock torch supports is combined."""

    def sometimes(chance):
        return dice.random() < chance

    if program.uses("pipeline"):
        program.schedule = dice.choice(SCHEDULES)
        if program.parallelism != "pipeline" and program.schedule == "ZBVZeroBubble":
            program.schedule = "Interleaved1F1B"
    else:
        program.accumulates = sometimes(0.3)

    if program.parallelism in ("ddp", "fsdp2", "hsdp") and sometimes(0.3):
        # Whoever consents to rebalancing has no layer whose result depends on the batch.
        program.balanced = program.accumulates = True
    elif program.uses("tp"):
        program.layers = dice.choice(["plain", "plain", "dropout"])
    elif sometimes(0.5):
        program.layers = dice.choice([*STATEFUL_LAYERS, "layer scale"])

    can_compile = (
        program.layers in ("plain", "layer scale")
        and program.parallelism != "fsdp1"
        and program.schedule != "ZBVZeroBubble"
    )
    if can_compile and sometimes(0.5 if program.uses("tp") else 0.2):
        is_whole = program.parallelism in ("none", "ddp", "tp") and sometimes(0.5)
        program.compiled = "model" if is_whole else "blocks"
    elif sometimes(0.15):
        program.width = 384  # its tensors outgrow a socket's buffer

    optimizers = ["SGD", "AdamW", "own"]
    if program.parallelism in ("none", "ddp", "pipeline"):
        optimizers.append("own, compiled")
    program.optimizer = dice.choice(optimizers)
    program.activation_checkpointing = sometimes(0.3)
    if program.parallelism == "ddp" and not program.balanced:
        program.unused_parameters = sometimes(0.4)
        program.communication_hook = sometimes(0.25)
    program.deterministic = sometimes(0.12)
    program.second_optimizer = sometimes(0.15)
    program.steps_before_init = sometimes(0.15)
    program.ending = "destroy" if sometimes(0.5) else dice.choice(list(ENDINGS))


def _draw_actions(program, dice):
    events, remedies = _events_for(program), _remedies_for(program)

    def some_events(most):
        return [Action(name) for name in dice.sample(events, dice.randint(0, most))]

    yield TRAIN
    yield from some_events(2)
    if program.parallelism == "none":
        yield from some_events(3)
        return

    for _ in range(dice.randint(1, 3)):
        yield Action("direct", dice.choice(remedies))
        if dice.random() < 0.3:
            yield from some_events(1)  # while the ranks are still agreeing
        yield from (SETTLE, TRAIN, *some_events(3))
        if dice.random() < 0.4:
            yield from (WITHDRAW, SETTLE, *some_events(1))

    if dice.random() < 0.15:
        on_and_off = Action("direct", dice.choice(remedies)), SETTLE, WITHDRAW, SETTLE
        yield from (*on_and_off, TRAIN, Action("take_census"))
        yield from (*on_and_off * 3, Action("train_long"), Action("check_growth"))


def _events_for(program):
    """Those that stock torch survives."""
    events = ["save", "copy", "load_in_workers"]
    if not (program.uses("fsdp2") and program.schedule == "Interleaved1F1B"):
        events.append("retry")
    if program.schedule != "ZBVZeroBubble":
        events += ["evaluate", "infer"]
    if program.parallelism != "none":
        events += ["save_distributed", "reinitialize"]
    if not program.uses("pipeline"):
        events.append("change_shape")
    can_capture = (
        program.device == "cuda"
        and program.parallelism in ("none", "ddp")
        and program.layers in ("plain", "batch norm", "layer scale")
        and program.optimizer in ("SGD", "own")
        and not (program.compiled or program.unused_parameters or program.balanced)
        and not (program.activation_checkpointing or program.communication_hook)
    )
    if can_capture:
        events.append("replay_graph")
    elif program.parallelism == "ddp":
        events.append("join")  # a model that has joined reads the device in every later step
    return events


def _remedies_for(program):
    choices = [(CHECKPOINT,), (RECONNECT,)]
    if program.uses("pipeline"):
        choices += [(REPLAN,), (REPLAN, DELEGATE)] * 2
        if program.uses("ddp") or program.uses("fsdp2"):
            choices += [(MULTIPATH,), (REPLAN, DELEGATE, MULTIPATH), (PROBE,)]
        return choices

    choices += [(MULTIPATH,), (MULTIPATH,), (PROBE,), (MULTIPATH, PROBE), (RECONNECT, MULTIPATH)]
    if program.ranks == 4:
        choices += [(REORDER,), (REORDER,), (REORDER, MULTIPATH), (REORDER, PROBE)]
    if program.parallelism == "ddp" and not program.communication_hook:
        choices += [(REDUCE,), (REDUCE,)]
    if program.balanced:
        choices += [(REBALANCE,)] * 4 + [(REBALANCE, MULTIPATH)]
    return choices
