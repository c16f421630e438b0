"""The training script that each rank runs. Only `_instrument` and `_build` know of Paceline."""

import atexit
import copy
import gc
import io
import itertools
import os
import pickle
import random
import re
import signal
import socket
import sys
import time
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as distributed_checkpoint
from torch._inductor.graph import GraphLowering
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader

from transparency import census, faults
from transparency.board import STOCK, WATCHED, Board, Journal
from transparency.comparison import Numbers
from transparency.models import BadBatch, Noise
from transparency.programs import CHECKPOINT, MICROBATCHES, RECONNECT
from transparency.training import ROWS, Training

_LONG_STEPS = 60
_STEPS_BEFORE_CAPTURE = 11
"""DDP times its first ten."""


class Script:
    def __init__(self, setup, side, rank):
        self._setup, self._program, self._side, self._rank = setup, setup.program, side, rank
        self._board = Board(setup.folder)
        self._journal = Journal(setup.folder, side, rank)
        self._index = -1
        """Of the action under way."""
        self._dice = random.Random(self._program.seed)
        """All ranks roll it alike."""
        self._batches = itertools.count()
        self._steps, self._losses = 0, []
        self._training = self._graph = self._probe = self._census = None

    def run(self):
        atexit.register(self._note, "exit", "its handlers ran")
        self._start()
        for index, action in enumerate(self._program.actions):
            self._index = index
            self._board.post(f"{self._side}-{self._rank}-reached-{self._index}")
            getattr(self, action.name)()
            self._note_state()
            if self._index == 0 and self._side == WATCHED and self._setup.fault:
                getattr(faults, self._setup.fault)()
        self._index += 1
        self._end()

    # The actions of a program.

    def train(self):
        for _ in range(self._dice.randint(3, 5)):
            self._step()

    def train_long(self):
        for _ in range(_LONG_STEPS):
            self._step()

    def direct(self):
        """The test sends the directive once all ranks are here. They do not wait for it."""

    def settle(self):
        """Trains until the directive is answered. The first rank at a step decides for all."""
        for step in itertools.count():
            key = f"stop-{self._index}-{step}"
            if self._side == WATCHED:
                stop = self._board.post(key, bool(self._board.read(f"settled-{self._index}")))
            else:
                stop = self._board.wait_for(key, unless="abandoned") is not False
            if stop:
                return
            self._step()
            if self._side == WATCHED:
                time.sleep(min(0.01 * 1.3**step, 0.5))  # ranks agree in the background

    def evaluate(self):
        with torch.no_grad():
            self._losses += self._training.evaluate(self._batch())
        self._step()

    def infer(self):
        with torch.inference_mode():
            self._losses += self._training.evaluate(self._batch())
        self._step()

    def change_shape(self):
        for _ in range(2):
            self._step(self._batch(rows=ROWS - 1))
        self._step()

    def save(self):
        """It goes back a step, to what it saved."""
        (model, *_), optimizer = self._training.models, self._training.optimizer
        file = io.BytesIO()
        torch.save((model.state_dict(), optimizer.state_dict()), file)
        self._step()
        file.seek(0)
        weights, moments = torch.load(file, weights_only=False)
        self._note("saved", [list(weights), list(moments), sorted(moments["param_groups"][0])])
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
        self._step()

    def save_distributed(self):
        models = dict(zip(self._training.stages, self._training.models, strict=True))
        folder = self._setup.folder / f"{self._side}-checkpoint-{self._index}"

        def state():
            return {name: model.state_dict() for name, model in models.items()}

        distributed_checkpoint.save(state(), checkpoint_id=folder)
        self._step()
        distributed_checkpoint.load(loaded := state(), checkpoint_id=folder)
        for name, model in models.items():
            model.load_state_dict(loaded[name])
        self._step()

    def copy(self):
        """As libraries do that keep whichever of a script's settings can be pickled."""
        training = self._training
        things = {"layers": training.stages, "optimizer": training.optimizer, "mesh": training.mesh}
        if dist.is_initialized():
            things["settings"] = {"rate": 0.1, "group": dist.group.WORLD}
        if self._program.parallelism == "ddp":
            things["wrapper"] = training.models[0]
        for name, thing in things.items():
            self._note(f"pickle of {name}", _outcome(lambda t=thing: _names_in(pickle.dumps(t))))
            self._note(f"copy of {name}", _outcome(lambda t=thing: type(copy.deepcopy(t)).__name__))
        self._step()

    def retry(self):
        """A first layer refuses its batch: on rank 0 alone, if nothing has been sent by then."""
        program, stages = self._program, self._training.stages
        has_buffers = program.layers in ("batch norm", "spectral norm")
        is_silent = program.parallelism in ("ddp", "pipeline", "tp")
        is_alone = is_silent and not (has_buffers or program.does("join") or program.compiled)
        if "0" in stages and (self._rank == 0 or not is_alone):
            stages["0"].refuses_next_batch = True
        batch = self._batch()
        try:
            self._step(batch)
        except Exception as error:
            if not isinstance(error.__cause__ or error, BadBatch):
                raise
            self._note("caught", type(error).__name__)
            self._step(batch)
        self._step()

    def join(self):
        batches, steps_before = [self._batch() for _ in range(4)], self._steps
        with self._training.models[0].join():
            for batch in batches if self._rank == 1 else batches[:2]:
                self._step(batch)
        self._steps = steps_before + len(batches)
        self._step()

    def load_in_workers(self):
        batches = [self._batch().cpu() for _ in range(3)]
        for batch in DataLoader(batches, None, num_workers=1, multiprocessing_context="fork"):
            self._step(batch.to(self._training.device))

    def reinitialize(self):
        """It drops its model before its group, and trains another in a new group."""
        self._note_state()
        dist.barrier()
        self._drop_model()
        dist.destroy_process_group()
        self._note_excess("left behind", census.handles)
        self._init_process_group()
        self._build()
        self.train()

    def replay_graph(self):
        """The graph of a whole step is captured once, and kept through all later directives."""
        if not self._graph:
            for _ in range(_STEPS_BEFORE_CAPTURE):
                self._step()
            graph, batch = torch.cuda.CUDAGraph(), self._batch()
            self._training.optimizer.zero_grad()
            # The other mode forbids calls that NCCL's watchdog makes from its own thread.
            mode = {"capture_error_mode": "thread_local", "stream": torch.cuda.current_stream()}
            with torch.cuda.graph(graph, **mode):
                self._graph = graph, batch, self._training.step(batch)
        graph, batch, losses = self._graph
        for _ in range(3):
            batch.copy_(self._batch())
            graph.replay()
            self._losses += [loss.clone() for loss in losses]
        self._step()

    def take_census(self):
        self._census = census.objects() + census.handles() + census.memory()

    def check_growth(self):
        self._note_excess("growth", lambda: (census.handles() + census.memory()) - self._census)
        self._note_excess("growth in objects", lambda: census.objects() - self._census)

    # The rest of the script.

    def _start(self):
        program = self._program
        if self._side == WATCHED:
            self._instrument()
        torch.use_deterministic_algorithms(program.deterministic)
        GraphLowering.save_output_code = partial(self._note_code, "Inductor's code")
        if program.does("replay_graph"):
            torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot be captured
        if program.steps_before_init:
            warm_up = _small_training(program.device)
            for _ in range(3):
                warm_up()
        if program.second_optimizer and self._rank == 0:
            self._probe = _small_training(program.device)
        if program.parallelism != "none":
            self._init_process_group()
        self._build()

    def _instrument(self):
        os.environ.update(self._setup.instrumentation)
        sys.modules.pop("sitecustomize", None)
        sys.path.insert(0, self._setup.bootstrap)
        __import__("sitecustomize")

    def _init_process_group(self):
        program, key = self._program, f"{self._side}-port-{self._index}"
        timeout = timedelta(seconds=self._setup.timeout_s)
        if self._rank == 0:
            listener = socket.create_server(("127.0.0.1", 0))
            port = self._board.post(key, listener.getsockname()[1])
            serving = {"is_master": True, "master_listen_fd": listener.detach()}
        else:
            port, serving = self._board.wait_for(key), {}
        store = dist.TCPStore("127.0.0.1", port, program.ranks, timeout=timeout, **serving)
        backend = "nccl" if program.device == "cuda" else "gloo"
        place = {"rank": self._rank, "world_size": program.ranks}
        dist.init_process_group(backend, store=store, timeout=timeout, **place)

    def _build(self):
        program, balanced = self._program, None
        if self._side == WATCHED and program.balanced:
            from paceline_torch import balanced
        if self._side == WATCHED and program.is_sent(RECONNECT):
            _let_any_candidate_win()
        self._training = Training(program, self._compile, balanced)
        if self._side == WATCHED and program.is_sent(CHECKPOINT):
            from paceline_torch import observe

            observe(self._training.optimizer, checkpoint=self._save_on_request)
        torch.manual_seed(self._training.data_rank)
        Noise.generator.manual_seed(self._training.data_rank)

    def _drop_model(self):
        self._training = self._graph = None
        torch.compiler.reset()
        gc.collect()

    def _end(self):
        ending = self._program.ending
        if dist.is_initialized():
            dist.barrier()
        if ending == "destroy" and dist.is_initialized():
            self._graph = None  # NCCL waits for the graphs that use a communicator
            dist.destroy_process_group()
            self._drop_model()
            self._note_excess("left behind", census.handles)
        self._board.post(f"{self._side}-{self._rank}-finished")
        if ending == "sys.exit":
            sys.exit(3)
        if ending == "raise":
            raise ValueError("the job's own error")
        if ending == "SIGTERM":
            signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
            signal.raise_signal(signal.SIGTERM)

    def _batch(self, rows=ROWS):
        training = self._training
        generator = torch.Generator().manual_seed(next(self._batches) * 8 + training.data_rank)
        batch = torch.randn(MICROBATCHES * rows, self._program.width, generator=generator)
        return batch.to(training.device, training.dtype)

    def _step(self, batch=None):
        # The two heads take turns, so that one of them is unused on this rank and not on the next.
        head = (self._steps + self._rank) % 2 if self._program.unused_parameters else 0
        self._losses += self._training.step(self._batch() if batch is None else batch, head)
        self._steps += 1
        if self._probe:
            self._probe()

    def _save_on_request(self):
        """A checkpoint may use collectives, so all ranks must save in the same step."""
        dist.barrier()
        Journal(self._setup.folder, "saves", self._rank).write(self._index, "step", self._steps)

    def _compile(self, graph, inputs):
        self._note_code("graph", graph.code)
        return torch._dynamo.lookup_backend(self._setup.compiler)(graph, inputs)

    # What it tells the test.

    def _note(self, subject, value):
        self._journal.write(self._index, subject, value)

    def _note_code(self, subject, code):
        self._note(subject, re.sub(r"#.*", "", code))  # comments have addresses and paths

    def _note_state(self):
        """Only here does the host wait for the device."""
        stages = self._training.stages
        tensors = {"losses": torch.stack(self._losses)} if self._losses else {}
        self._losses = []
        for name, weight in stages.named_parameters():
            tensors |= {name: weight, f"gradient of {name}": weight.grad}
        tensors |= dict(stages.named_buffers())
        self._note("numbers", {name: _numbers(t) for name, t in tensors.items() if t is not None})

        states = [torch.get_rng_state(), Noise.generator.get_state()]
        if self._program.device == "cuda":
            states.append(torch.cuda.get_rng_state())
        self._note("generators", [_numbers(state).digest for state in states])

    def _note_excess(self, subject, count):
        """The watched rank waits until it holds no more than the stock one, or gives up."""
        key = f"{subject}-{self._index}-{self._rank}"
        if self._side == STOCK:
            self._board.post(key, count())
            self._note(subject, {})
            return
        stock = self._board.wait_for(key)
        deadline = time.monotonic() + self._setup.letting_go_s
        while (excess := census.excess(count(), stock)) and time.monotonic() < deadline:
            time.sleep(0.1)
        self._note(subject, excess)


def _let_any_candidate_win():
    """On loopback none is quicker than the job's own connections."""
    from paceline_torch._plugins.routes import draw, stopwatch

    draw._CLEARLY_QUICKER = float("inf")
    stopwatch._LONG_ENOUGH_MS = 0.001


def _small_training(device):
    layer = torch.nn.Linear(2, 1, device=device)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)

    def step():
        optimizer.zero_grad()
        layer(torch.ones(2, device=device)).sum().backward()
        optimizer.step()

    return step


def _numbers(tensor):
    local = tensor.to_local() if isinstance(tensor, DTensor) else tensor
    return Numbers.of(local.detach().cpu().numpy())


def _names_in(pickled):
    """A pickle that names Paceline could not be loaded without it."""
    return sorted(set(re.findall(rb"paceline\w*", pickled)))


def _outcome(attempt):
    try:
        return attempt()
    except Exception as error:
        return f"{type(error).__name__}: {re.sub('0x[0-9a-f]+', '', str(error))}"
