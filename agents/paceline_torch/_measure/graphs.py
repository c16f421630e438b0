"""What each CUDA graph holds. Replaying one runs no Python, and moves none of torch's counts."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from paceline_torch import _patches
from paceline_torch._failsafe import guarded
from paceline_torch._measure import collectives
from paceline_torch._measure.groups import Group, all_groups
from paceline_torch._measure.stream import Activity
from paceline_torch._measure.waits import Call
from paceline_torch._optimizers import Update

_GraphHook = Callable[[Any], None]


@dataclass
class _Contents:
    collectives: dict[Group, int] = field(default_factory=dict)
    updates: list[Update] = field(default_factory=list)


class Graphs:
    def __init__(self, on_replay: Callable[[list[Update]], None]) -> None:
        """`on_replay` is given the optimizer updates of each graph that has been launched."""
        self._on_replay = on_replay
        self._contents = WeakKeyDictionary[Any, _Contents]()
        self._begun_before: dict[Group, int] = {}
        self._updates: list[Update] = []
        self._replay: Call | None = None

    def install(self) -> None:
        capture_start, capture_end = _hook(self._capture_start), _hook(self._capture_end)
        replay_start, replay_end = _hook(self._replay_start), _hook(self._replay_end)
        if _patches.is_in_torch("torch.cuda.graphs.register_graph_replay_end_hook"):
            _patches.add_hook("torch.cuda.graphs.register_graph_capture_start_hook", capture_start)
            _patches.add_hook("torch.cuda.graphs.register_graph_capture_end_hook", capture_end)
            _patches.add_hook("torch.cuda.graphs.register_graph_replay_start_hook", replay_start)
            _patches.add_hook("torch.cuda.graphs.register_graph_replay_end_hook", replay_end)
            return
        _patches.wrap("torch.cuda.CUDAGraph.capture_begin", partial(_between, before=capture_start))
        _patches.wrap("torch.cuda.CUDAGraph.capture_end", partial(_between, after=capture_end))
        around_replay = partial(_between, before=replay_start, after=replay_end)
        _patches.wrap("torch.cuda.CUDAGraph.replay", around_replay)

    def note_captured(self, update: Update) -> None:
        self._updates.append(update)

    def _capture_start(self, _: Any) -> None:
        self._begun_before = {group: group.begun for group in all_groups()}
        self._updates = []

    def _capture_end(self, graph: Any) -> None:
        contents = _Contents(updates=self._updates)
        for group in all_groups():
            if count := group.begun - self._begun_before.get(group, 0):
                contents.collectives[group] = count
                group.is_captured = True
        self._contents[graph] = contents

    def _replay_start(self, graph: Any) -> None:
        contents = self._contents.get(graph)
        if contents and contents.collectives and (waits := collectives.waits):
            waits.step.whole = False
            self._replay = waits.enter()

    def _replay_end(self, graph: Any) -> None:
        if self._replay and (waits := collectives.waits):
            waits.leave(self._replay._replace(began=None), key=None, activity=Activity.UNKNOWN)
        self._replay = None
        contents = self._contents.get(graph) or _Contents()
        for group, count in contents.collectives.items():
            group.diverted += count
        self._on_replay(contents.updates)


def _hook(method: _GraphHook) -> _GraphHook:
    safe = guarded(method)
    return _patches.never_compiled(lambda graph: safe(graph))


def _between(
    original: Any, before: _GraphHook = lambda _: None, after: _GraphHook = lambda _: None
) -> Callable[..., Any]:
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        before(self)
        try:
            return original(self, *args, **kwargs)
        finally:
            after(self)

    return _patches.never_compiled(call)
