"""DeepSpeed on a CPU, where it would compile a shared-memory all-reduce as it starts."""

import importlib
import os

os.environ["DS_ACCELERATOR"] = "cpu"
importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None
