"""However optimizers are wrapped and combined, each training step is counted once."""

import pickle
import warnings
from types import SimpleNamespace

import pytest
import torch
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.optim import SGD, AdamW, Optimizer

from paceline.wire.channels import CHECKPOINT_FILE
from paceline_torch import observe
from pipelines import instrument
from ranks import WIDTH, directive, plain_layers, publish

STEPS = 6


class ByDescentOnly(Optimizer):
    """Shaped as Accelerate's."""

    def __init__(self, inner):
        self.inner = inner

    def step(self):
        self.inner.step()


class Chained:
    """Shaped as Megatron's."""

    def __init__(self, *parts):
        self.chained = [SimpleNamespace(optimizer=part, step=part.step) for part in parts]

    def step(self):
        for part in self.chained:
            part.step()


class Container(Optimizer):
    """Shaped as torchtitan's, which has hooks of its own."""

    def __init__(self, *parts):
        self.parts = parts
        super().__init__([w for part in parts for w in part.param_groups[0]["params"]], {})

    def step(self):
        for part in self.parts:
            part.step()


class Derived(SGD):
    def step(self):
        super().step()


class ByGroup:
    """Shaped as DeepSpeed's ZeRO, which steps its optimizer once for each group of weights."""

    def __init__(self, model):
        self.optimizer = AdamW([{"params": [weight]} for weight in model.parameters()])

    def step(self):
        groups = self.optimizer.param_groups
        for group in groups:
            self.optimizer.param_groups = [group]
            self.optimizer.step()
        self.optimizer.param_groups = groups


class SignDescent(Optimizer):
    """Unlike torch's own optimizers, it can be compiled into one graph."""

    def __init__(self, weights):
        super().__init__(weights, {})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight.sub_(0.01 * weight.grad.sign())


def halves(model):
    return SGD(model[0].parameters()), AdamW(model[2].parameters())


OPTIMIZERS = {
    "wrapped twice": lambda m: ByDescentOnly(ByDescentOnly(SGD(m.parameters()))),
    "chained": lambda m: Chained(*halves(m)),
    "chained and wrapped": lambda m: Chained(*map(ByDescentOnly, halves(m))),
    "in a container": lambda m: Container(*halves(m)),
    "by group": ByGroup,
    "derived": lambda m: halves(m) and Derived(m.parameters()),
    "ZeRO": lambda m: ZeroRedundancyOptimizer(m.parameters(), SGD),
}


def train(model, step, steps=STEPS):
    for _ in range(steps):
        model(torch.ones(1, WIDTH)).sum().backward()
        step()


def steps_counted(gang):
    return [heartbeat.steps_done for heartbeat in gang.heartbeats(0) if heartbeat.ended_us]


@pytest.mark.parametrize("how", ["instrumented", "observed", "both"])
@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_each_step_is_counted_once(gang, make, how):
    def work(_):
        if how != "observed":
            instrument()
        optimizer = make(model := plain_layers(0))
        if how != "instrumented":
            observe(optimizer)
        train(model, optimizer.step)

    gang.run(work, ranks=1)

    assert steps_counted(gang) == list(range(1, STEPS + 1))


def test_an_optimizer_that_steps_only_at_times_or_is_replaced_loses_no_step(gang):
    def work(_):
        instrument()
        both, turns = list(halves(model := plain_layers(0))), iter(range(99))
        train(model, lambda: (both[0].step(), next(turns) % 3 or both[1].step()))
        both.clear()
        train(model, SGD(model.parameters()).step)

    gang.run(work, ranks=1)

    assert steps_counted(gang)[-1] == 2 * STEPS


@pytest.mark.parametrize(("kind", "fullgraph"), [(AdamW, False), (SignDescent, True)])
def test_a_compiled_step_is_counted_and_has_the_graphs_that_it_has_in_stock(gang, kind, fullgraph):
    def graphs_of_training():
        torch.compiler.reset()
        graphs, optimizer = [], kind((model := plain_layers(0)).parameters())

        def backend(graph, _):
            graphs.append([str(node.target) for node in graph.graph.nodes])
            return graph

        train(model, torch.compile(lambda: optimizer.step(), backend=backend, fullgraph=fullgraph))
        return graphs

    def work(_):
        stock = graphs_of_training()
        instrument()
        return stock, graphs_of_training()

    ((stock, ours),) = gang.run(work, ranks=1)

    assert ours == stock != []
    assert steps_counted(gang) == list(range(1, STEPS + 1))


def test_the_model_and_its_optimizer_can_still_be_pickled(gang):
    def work(_):
        instrument()
        train(model := plain_layers(0), (optimizer := SGD(model.parameters())).step)
        with warnings.catch_warnings(action="error"):
            return len(pickle.dumps((model, optimizer)))

    assert gang.run(work, ranks=1)[0]


@pytest.mark.parametrize("name", ["chained", "in a container", "by group"])
def test_a_checkpoint_comes_after_the_last_optimizer_of_its_step(gang, name):
    def work(_):
        optimizer, seen = OPTIMIZERS[name](model := plain_layers(0)), []
        observe(optimizer, checkpoint=lambda: seen.append((len(after), model[2].bias.tolist())))
        after = []
        publish(directive(1, None, remediation="job-r1"), CHECKPOINT_FILE)
        train(model, lambda: (optimizer.step(), after.append(model[2].bias.tolist())))
        ((step, saved),) = seen
        return saved == after[step]

    assert gang.run(work, ranks=1) == [True]
