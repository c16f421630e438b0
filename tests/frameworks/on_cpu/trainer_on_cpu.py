"""Accelerate grants FSDP only to accelerators, and on a CPU would run DDP in silence."""

from accelerate.state import AcceleratorState, DistributedType, PartialState

_start = AcceleratorState.__init__


def _start_with_fsdp(self, *args, **kwargs):
    _start(self, *args, **kwargs)
    if plugin := kwargs.get("fsdp_plugin"):
        self.fsdp_plugin = plugin
        self.distributed_type = PartialState._shared_state["distributed_type"] = (
            DistributedType.FSDP
        )


AcceleratorState.__init__ = _start_with_fsdp
