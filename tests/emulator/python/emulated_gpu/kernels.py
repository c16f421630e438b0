"""Chooses the CUDA kernels that `kernels/operators.cpp` replaces. It does not start CUDA."""

import contextlib
import ctypes
import os
import warnings
from pathlib import Path

import torch

from emulated_gpu import substitutes

CYCLES_PER_S = 2e9
"""The clock that `torch.cuda._sleep` counts, which is about an H100's."""

# These launch no kernel. They call only CUDA's runtime or the allocator, so the real ones work.
_HOST_ONLY = {
    "_efficientzerotensor",
    "_local_scalar_dense",
    "_pin_memory",
    "_resize_output_",
    "empty",
    "empty_strided",
    "is_pinned",
    "is_set_to",
    "record_stream",
    "resize_",
    "set_",
}

_runtime = ctypes.CDLL(None)
_operators = ctypes.CDLL(str(Path(os.environ["EMULATED_GPU_LIBRARIES"], "liboperators.so")))
_library = torch.library.Library("aten", "IMPL")


def replace():
    with _without_warnings():  # torch warns that a kernel is being overridden
        for name in ["copy_", *_operators_with_kernels()]:
            _operators.emulated_gpu_replace_kernel(name.encode())
        for operator, substitute in substitutes.by_operator().items():
            _library.impl(operator, substitute, "CUDA", allow_override=True)
    torch.cuda._sleep = _sleep
    # torch counts devices through NVML, which does not start CUDA, and so leaves a fork possible.
    torch.cuda._device_count_nvml = lambda: _runtime.emulated_gpu_count()

    # cuDNN and fused attention have no CPU kernels. Without them torch takes plain operators.
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    torch.backends.cuda.enable_cudnn_sdp(False)


def _operators_with_kernels():
    """Names such as `add.Tensor`."""
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, name = qualified.partition("::")
        base, _, overload = name.partition(".")
        if namespace != "aten" or base in _HOST_ONLY:
            continue
        has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key(qualified, "CUDA")
        if has_kernel and not _is_view(base, overload):
            yield name


def _is_view(base, overload):
    schema = torch._C._dispatch_find_schema_or_throw(f"aten::{base}", overload).schema()
    return any(result.alias_info and not result.alias_info.is_write for result in schema.returns)


def _sleep(cycles):
    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    _runtime.emulated_gpu_sleep(stream, ctypes.c_double(cycles / CYCLES_PER_S))


@contextlib.contextmanager
def _without_warnings():
    """Silences Python's warnings, and those that C++ writes to standard error."""
    stderr = os.dup(2)
    try:
        with Path(os.devnull).open("w") as nowhere, warnings.catch_warnings(action="ignore"):
            os.dup2(nowhere.fileno(), 2)
            yield
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
