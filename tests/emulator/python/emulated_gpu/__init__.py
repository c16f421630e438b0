"""Turns the emulated GPU on in a Python process, as soon as that process has imported torch.

Every Python process under `tests/emulator/run` imports this package at its start, through
`emulated_gpu.pth`. So it imports nothing itself, and it leaves `sitecustomize` to Paceline.
"""

import sys


class _AfterTorchImport:
    """A finder that lets the others find torch, and replaces its kernels once it is imported."""

    def find_spec(self, name, path, target=None):
        if name != "torch":
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if spec := finder.find_spec(name, path, target):
                _replace_kernels_after(spec.loader)
                return spec
        return None


def _replace_kernels_after(loader):
    run_module = loader.exec_module

    def exec_module(torch):
        run_module(torch)
        if torch.version.cuda:  # a CPU build, in another environment, is left as it is
            from emulated_gpu import kernels

            kernels.replace()

    loader.exec_module = exec_module


sys.meta_path.insert(0, _AfterTorchImport())
