"""Faults of kinds that the library once had. A test plants each, to show that it is caught."""

import socket
import threading

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook


def _passing_on(function):
    return lambda *args, **kwargs: function(*args, **kwargs)


def replace_wait_tensor():
    """torch hashes an operator by `_op`, so its compiler no longer knows this one."""
    wait_tensor = torch.ops._c10d_functional.wait_tensor
    for operator in wait_tensor, wait_tensor.default:
        operator._op = _passing_on(operator._op)


def wrap_reduce_ex():
    """Pickling's two methods once passed for the collective `reduce`."""
    for name in "__reduce__", "__reduce_ex__":
        setattr(dist.ProcessGroup, name, _passing_on(getattr(dist.ProcessGroup, name)))


def route_integers():
    """DDP's map of used weights goes one way from its reducer, and another from a joined rank."""
    from paceline_torch._plugins.routes.detour import Detour

    begin = Detour.begin

    def begin_by_caller(detour, call):
        is_map = call.operator.name == "allreduce_" and not call["tensors"][0].is_floating_point()
        return call.begin() if is_map and call.is_from_ddps_reducer else begin(detour, call)

    Detour.begin = begin_by_caller


def leak():
    """A tensor in every step, and once a thread and a descriptor that outlive the group."""
    leaked = [socket.socket()]
    register_optimizer_step_post_hook(lambda *_: leaked.append(torch.zeros(8192)))
    threading.Thread(target=threading.Event().wait, name="leaked", daemon=True).start()
