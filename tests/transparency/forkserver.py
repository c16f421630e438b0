"""A process that imports torch once, and forks the ranks of one trial after another.

It never imports Paceline's library. Unlike multiprocessing's children, a rank ends as a script
does: through its exit handlers and the interpreter's shutdown. It reads trials' folders from stdin.
"""

import faulthandler
import gc
import os
import pickle
import signal
import sys
from pathlib import Path

import torch
import torch._inductor.compile_fx

from transparency.board import STOCK, WATCHED, Board
from transparency.rank import Script


def serve():
    """Returns a script in each rank, and None in this process once there are no more trials."""
    is_warm = False
    for line in sys.stdin:
        setup = pickle.loads(Path(line.strip(), "setup").read_bytes())
        if setup.program.device == "cpu" and setup.program.compiles and not is_warm:
            warm_up_inductor()
            is_warm = True
        gc.freeze()  # a rank's collections would copy all of this process's pages

        board, ranks = Board(setup.folder), {}
        for side in STOCK, WATCHED:
            for rank in range(setup.program.ranks):
                if not (pid := os.fork()):
                    enter_rank(setup, side, rank)
                    return Script(setup, side, rank)
                ranks[pid] = f"{side}-{rank}"
                board.post(f"{side}-{rank}-pid", pid)
        while ranks:
            pid, status = os.wait()
            board.post(f"{ranks.pop(pid)}-status", os.waitstatus_to_exitcode(status))
    return None


def warm_up_inductor():
    """Its first compilation takes many seconds. On CUDA, it would leave us unable to fork."""
    torch.compile(lambda x: x.tanh())(torch.ones(8, requires_grad=True)).sum().backward()
    torch.compiler.reset()


def enter_rank(setup, side, rank):
    log = os.open(setup.folder / f"{side}-{rank}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in sys.stdout, sys.stderr:
        os.dup2(log, stream.fileno())
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1, chain=True)  # a hung rank says where it is, and ends
    # Each rank poses as a node. NCCL, too, refuses two ranks on one GPU of one host.
    os.environ.update(RANK=str(rank), GROUP_RANK=str(rank), NCCL_HOSTID=f"host-{rank}")
    os.environ.update(WORLD_SIZE=str(setup.program.ranks), LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")


if __name__ == "__main__" and (script := serve()):
    script.run()
