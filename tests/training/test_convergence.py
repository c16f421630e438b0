"""A small transformer learns the project's licence, one character at a time."""

import os
from contextlib import closing
from pathlib import Path
from statistics import mean

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from aggregators import Processes, to_aggregators
from paceline_torch import adapt_reduction
from ranks import Gang, publish

TEXT = torch.tensor(list((Path(__file__).parents[2] / "LICENSE").read_bytes()))
CONTEXT, WIDTH, STEPS = 16, 32, 120


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(128, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.block = nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, dropout=0, batch_first=True)
        self.head = nn.Linear(WIDTH, 128)

    def forward(self, tokens):
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        return self.head(self.block(self.tokens(tokens) + self.places.weight, mask, is_causal=True))


def losses(folder, bits=None):
    """On the ring unless `bits` is given."""
    folder.mkdir()

    def work(rank):
        os.environ["GROUP_RANK"] = str(rank)
        torch.manual_seed(0)
        model, seen = DistributedDataParallel(LanguageModel()), []
        if bits:
            publish(to_aggregators(1, [endpoint], seats=4))
            adapt_reduction(model, bits=bits)
        optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
        torch.manual_seed(rank)
        for _ in range(STEPS):
            starts = torch.randint(len(TEXT) - CONTEXT, (8, 1))
            batch = TEXT[starts + torch.arange(CONTEXT + 1)]
            loss = nn.functional.cross_entropy(model(batch[:, :-1]).transpose(1, 2), batch[:, 1:])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            seen.append(loss.item())
        return seen

    with closing(Processes(folder)) as aggregators:
        endpoint, gang = aggregators.start(), Gang(folder)
        by_rank = gang.run(work, ranks=4)
    if bits:
        assert sum(s.reduction_mode == "aggregator" for s in gang.steps()) > STEPS - 8
        assert not gang.steps()[-1].reduction.lost
    return list(map(mean, zip(*by_rank, strict=True)))


def test_it_reaches_the_rings_loss(tmp_path):
    ring = losses(tmp_path / "ring")
    assert mean(ring[-10:]) < ring[0] / 2
    for bits, tolerance in (32, 1e-3), (16, 1e-2):
        summed = losses(tmp_path / str(bits), bits)
        assert mean(summed[-10:]) == pytest.approx(mean(ring[-10:]), rel=tolerance)
