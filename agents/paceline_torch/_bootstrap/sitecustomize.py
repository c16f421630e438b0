"""Turns Paceline on in a program that does not mention it. This folder is put on PYTHONPATH.

Every Python process in the container runs this file, so it imports next to nothing. The library is
loaded only in one that steps an optimizer or a pipeline schedule. It stands apart from the library,
and in plain syntax, so that it can outlive a broken one and an old interpreter.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))  # noqa: PTH100, PTH120
_LIBRARY = os.path.dirname(os.path.dirname(_HERE))  # noqa: PTH120

_loaded = dict()  # type: dict[str, Any]  # noqa: C408
_failed = False


def _give_up(error: BaseException) -> None:
    global _failed
    if not _failed:
        reason = " ".join(f"{type(error).__name__}: {error}".split())
        sys.stderr.write(f"Paceline is off in this process, and training goes on ({reason}).\n")
    _failed = True


def _load(module: str, name: str) -> "Any":
    """None if it cannot be had. If the job has imported a copy of its own, that one is used."""
    if name not in _loaded and not _failed:
        sys.path.insert(0, _LIBRARY)
        try:
            _loaded[name] = getattr(__import__(module, fromlist=[name]), name)
        except Exception as error:
            _give_up(error)
        finally:
            sys.path.remove(_LIBRARY)
    return _loaded.get(name)


def _hook_optimizers(module: "Any") -> None:
    def forwarding(name: str) -> "Any":
        def hook(optimizer: object, *_: object) -> None:
            target = _load("paceline_torch._observe", name)
            if target:
                target(optimizer)

        # torch.compiler.disable would import the compiler now, and this does so at the first call.
        return sys.modules["torch"]._disable_dynamo(hook)

    module.register_optimizer_step_pre_hook(forwarding("before_injected_step"))
    module.register_optimizer_step_post_hook(forwarding("after_injected_step"))


def _hook_schedules(module: "Any") -> None:
    from functools import wraps

    def adopting(step: "Any") -> "Any":
        @wraps(step)
        def adopted_step(self: object, *args: object, **kwargs: object) -> object:
            watching = _load("paceline_torch._plugins.pipeline.adoption", "watching")
            if not watching:
                return step(self, *args, **kwargs)
            with watching(self):
                return step(self, *args, **kwargs)

        return adopted_step

    for base in module.PipelineScheduleSingle, module.PipelineScheduleMulti:
        base.step = adopting(base.step)


_HOOKS = {
    "torch.optim.optimizer": _hook_optimizers,
    "torch.distributed.pipelining.schedules": _hook_schedules,
}


def _hook(name: str, module: object) -> None:
    try:
        _HOOKS[name](module)
    except Exception as error:
        _give_up(error)


class _AfterImport:
    """A finder that lets the others find a module, and hooks it once it has been run."""

    def find_spec(self, name: str, path: "Any", target: "Any" = None) -> "Any":
        if name not in _HOOKS:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        found = (each.find_spec(name, path, target) for each in later if hasattr(each, "find_spec"))
        spec = next(filter(None, found), None)  # type: Any
        if spec and hasattr(spec.loader, "path"):  # then the loader is this module's alone
            run = spec.loader.exec_module

            def run_and_hook(module: object) -> None:
                run(module)
                _hook(name, module)

            spec.loader.exec_module = run_and_hook
        return spec


def _run_the_images_own() -> None:
    """Python runs only the first sitecustomize on its path, and this one has taken that place."""
    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != _HERE]  # noqa: PTH100
sys.path.append(_LIBRARY)  # so that the job may import paceline_torch, if it has none of its own
sys.meta_path.insert(0, _AfterImport())
for _name in _HOOKS.keys() & sys.modules.keys():  # a .pth file may have imported torch
    _hook(_name, sys.modules[_name])
_run_the_images_own()
