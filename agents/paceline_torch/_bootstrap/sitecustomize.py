"""Turns Paceline on in a program that does not mention it. This folder is put on PYTHONPATH.

Every Python process in the container runs this file, so it imports next to nothing. The library is
loaded only in one that makes a process group or an optimizer. This file stands apart from the
library, and in plain syntax, so that it can outlive a broken one and an old interpreter.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))  # noqa: PTH100, PTH120
_LIBRARY = os.path.dirname(os.path.dirname(_HERE))  # noqa: PTH120

_PIPELINING = "torch.distributed.pipelining"

_triggers = []  # type: list[tuple[object, str, object, object]]
_is_loaded = False
_failed = False


def _give_up(error: BaseException) -> None:
    global _failed
    if not _failed:
        reason = " ".join(f"{type(error).__name__}: {error}".split())
        sys.stderr.write(f"Paceline is off in this process, and training goes on ({reason}).\n")
    _failed = True


def _install(module: str) -> None:
    """If the job has imported a copy of the library of its own, that one is used."""
    if _failed:
        return
    sys.path.insert(0, _LIBRARY)
    try:
        __import__(module, fromlist=["install"]).install()
    except Exception as error:
        _give_up(error)
    finally:
        sys.path.remove(_LIBRARY)


def _load_library() -> None:
    global _is_loaded
    if _is_loaded:
        return
    _is_loaded = True
    for owner, name, original, trigger in _triggers:
        if getattr(owner, name) is trigger:
            setattr(owner, name, original)
    _install("paceline_torch._hooks")
    if _PIPELINING in sys.modules:
        _on_pipelining(sys.modules[_PIPELINING])


def _load_after(owner: object, name: str) -> None:
    """Has the first call of one of torch's functions load the library."""
    original = getattr(owner, name)

    def trigger(*args: object, **kwargs: object) -> object:
        result = original(*args, **kwargs)
        if not sys.modules["torch"].compiler.is_dynamo_compiling():
            _load_library()
        return result

    if not _is_loaded:
        setattr(owner, name, trigger)
        _triggers.append((owner, name, original, trigger))


def _on_c10d(module: "Any") -> None:
    _load_after(module, "_update_default_pg")
    if module.is_initialized():
        _load_library()


def _on_optimizers(module: "Any") -> None:
    _load_after(module.Optimizer, "_patch_step_function")


def _on_pipelining(_: object) -> None:
    if _is_loaded:
        _install("paceline_torch._plugins.pipeline.adoption")


_HOOKS = {
    "torch.distributed.distributed_c10d": _on_c10d,
    "torch.optim.optimizer": _on_optimizers,
    _PIPELINING: _on_pipelining,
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
for _name in _HOOKS:
    if _name in sys.modules:  # a .pth file may have imported torch
        _hook(_name, sys.modules[_name])
_run_the_images_own()
