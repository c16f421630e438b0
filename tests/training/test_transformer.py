"""A small language model, trained for real."""

import inspect
import itertools
import random

import torch
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

from builders import problem
from paceline.pipeline import plan
from paceline_torch import AdaptiveSchedule
from ranks import MICROBATCHES, all_forwards_first, directive, one_at_a_time, publish

STAGES, STEPS, WIDTH, CONTEXT, VOCABULARY = 3, 48, 32, 16, 128
TEXT = torch.tensor(list(inspect.getsource(inspect.getmodule(plan)).encode("ascii")))


class Decoder(nn.Module):
    def __init__(self, stage):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH) if stage == 0 else None
        self.position = nn.Parameter(torch.zeros(CONTEXT, WIDTH)) if stage == 0 else None
        self.block = nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, dropout=0.1, batch_first=True)
        self.head = nn.Linear(WIDTH, VOCABULARY) if stage == STAGES - 1 else nn.Identity()

    def forward(self, x):
        if self.embedding:
            x = self.embedding(x) + self.position
        return self.head(self.block(x, nn.Transformer.generate_square_subsequent_mask(CONTEXT)))


def next_byte_loss(logits, targets):
    return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def loss_curve(rank, schedule_class, before_step=lambda _: None, **options):
    torch.manual_seed(rank)
    model, data, curve = Decoder(rank), torch.Generator().manual_seed(0), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    stage = PipelineStage(model, rank, STAGES, torch.device("cpu"))
    schedule = schedule_class(stage, MICROBATCHES, next_byte_loss, **options)
    for step in range(STEPS):
        before_step(step)
        starts = torch.randint(len(TEXT) - CONTEXT, (2 * MICROBATCHES, 1), generator=data)
        text, losses = TEXT[starts + torch.arange(CONTEXT + 1)], []
        optimizer.zero_grad()
        schedule.step(*[text[:, :-1]] * stage.is_first, target=text[:, 1:], losses=losses)
        optimizer.step()
        curve += [torch.stack(losses).mean().item()] if losses else []
    return curve


def test_many_forced_switches_leave_the_loss_curve_exactly_as_it_was(gang):
    slow_links = [problem(STAGES, MICROBATCHES, MICROBATCHES, d) for d in ([60, 0], [0, 60])]
    orders = [None, one_at_a_time(), all_forwards_first(), *map(plan, slow_links)]
    courses = list(itertools.product(orders, [(), (0,), (1,), (0, 1)]))
    random.Random(0).shuffle(courses)

    def switch(step):
        order, delegated = courses[step % len(courses)]
        publish(directive(step + 1, order, delegated_links=delegated))

    def work(rank):
        room = {"max_activations": MICROBATCHES}
        stock = loss_curve(rank, Schedule1F1B)
        unswitched = loss_curve(rank, AdaptiveSchedule, **room)
        return stock, unswitched, loss_curve(rank, AdaptiveSchedule, switch, **room)

    stock, unswitched, switched = gang.run(work, ranks=STAGES)[-1]

    assert switched == unswitched == stock
    assert switched[-1] < 0.7 * switched[0]
    assert len({step.directive.generation for step in gang.steps()}) > STEPS // 2
