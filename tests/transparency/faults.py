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


class _RouteForIntegers(dist.ProcessGroup):
    """Floats go to the group that Paceline gave, and integers by a way of their own."""

    def __init__(self, given, for_integers):
        super().__init__(given.rank(), given.size())
        self._given, self._for_integers = given, for_integers

    def allreduce(self, tensors, options):
        group = self._given if tensors[0].is_floating_point() else self._for_integers
        return group.allreduce(tensors, options)


def route_integers():
    """DDP's map of used weights takes a route, while a rank that has joined keeps to its group."""
    for_integers, update = dist.new_group(), dist.Reducer._update_process_group
    kept_alive = []

    def update_to_route(reducer, group):
        if group is not dist.group.WORLD:
            group = _RouteForIntegers(group, for_integers)
            kept_alive.append(group)
        update(reducer, group)

    dist.Reducer._update_process_group = update_to_route


def leak():
    """A tensor in every step, and once a thread and a descriptor that outlive the group."""
    leaked = [socket.socket()]
    register_optimizer_step_post_hook(lambda *_: leaked.append(torch.zeros(8192)))
    threading.Thread(target=threading.Event().wait, name="leaked", daemon=True).start()
