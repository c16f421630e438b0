"""The error bound that docs/reduction.md states."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline_torch._plugins.routes.reduction.fixed_point import (
    BLOCK,
    FLOATS,
    INTEGERS,
    LEAST_EXPONENT,
    FixedPoint,
    dequantize,
    quantize,
)
from paceline_torch._plugins.routes.reduction.layout import spans

SHAPES = {
    "normal": lambda x: x.normal_(),
    "heavy tails": lambda x: x.cauchy_() ** 3,
    "mostly zeros": lambda x: x.normal_() * (torch.rand_like(x) < 0.01),
    "zeros": lambda x: x.zero_(),
    "all at the peak": lambda x: x.fill_(1 - 2.0**-24),
    "all at a power of two": lambda x: x.fill_(-1),
}


def averaged(values, bits):
    """One row a node. Returns the mean, and the sums as wide integers."""
    fixed = FixedPoint(bits, len(values))
    blocks = values.float().view(len(values), -1, BLOCK).clone()
    if not (scales := fixed.scales(torch.stack(list(map(fixed.exponents, blocks))).amax(0))):
        return None
    integers, mean = torch.empty_like(blocks, dtype=INTEGERS[bits]), torch.empty_like(blocks[0])
    quantize(blocks, scales[0], integers)
    dequantize(integers.sum(0, dtype=integers.dtype), scales[1], mean)
    return mean.double() / len(values), integers.sum(0, dtype=torch.int64)


@settings(max_examples=400)
@given(
    nodes=st.sampled_from([1, 2, 3, 4, 5, 8, 33, 64, 129, 256]),
    bits=st.sampled_from([16, 32]),
    dtype=st.sampled_from(FLOATS),
    shape=st.sampled_from(list(SHAPES)),
    exponent=st.integers(-150, 126) | st.integers(-20, 16),
    seed=st.integers(0, 2**31),
)
def test_sums_never_overflow_and_the_mean_is_within_the_bound(
    nodes, bits, dtype, shape, exponent, seed
):
    torch.manual_seed(seed)
    values = SHAPES[shape](torch.empty(nodes, BLOCK * (2 if nodes < 64 else 1)).double())
    largest = min(torch.finfo(dtype).max, 2.0**126 / nodes)  # DDP divides before it sums
    values = (values * 2.0**exponent).clamp(-largest, largest).to(dtype)

    mean, sums = averaged(values, bits)

    exact = values.double().view(nodes, -1, BLOCK)
    peak = exact.abs().amax((0, 2)).clamp(min=2.0**LEAST_EXPONENT).unsqueeze(1)
    precision = bits - 1 - (nodes - 1).bit_length()
    bound = peak / (2**precision - 1) + 2.0**-22 * exact.mean(0).abs()
    assert sums.abs().max() < 2 ** (bits - 1)
    assert ((mean - exact.mean(0)).abs() <= bound).all()
    assert (mean[(exact == 0).all(0)] == 0).all()


def test_an_outlier_coarsens_only_its_own_block():
    values = torch.full((4, 2 * BLOCK), 1e-3)
    values[0, 0] = 1e9
    mean, _ = averaged(values, 16)
    assert (mean[0, 1], mean[1, 0]) == (0, pytest.approx(1e-3, rel=2e-4))


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf, 3.4e38])
def test_a_value_that_no_scale_fits_is_left_to_the_ring(value):
    values = torch.ones(3, 2 * BLOCK)
    values[1, BLOCK + 5] = value
    assert averaged(values, 32) is None


@given(st.lists(st.integers(1, 3 * BLOCK) | st.just(BLOCK), min_size=1, max_size=8))
def test_every_value_is_staged_once_and_no_block_has_two_gradients(sizes):
    owners = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    staged = torch.full((3 * len(sizes) * BLOCK,), -1)
    for span in spans(len(owners), torch.tensor(sizes).cumsum(0).tolist()):
        staged[span.in_blocks] = owners[span.in_bucket]

    assert torch.equal(staged[staged >= 0], owners)
    assert all(len(block[block >= 0].unique()) <= 1 for block in staged.view(-1, BLOCK))
