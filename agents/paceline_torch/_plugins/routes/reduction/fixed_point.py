"""Floats as integers that can be summed in any order, with a scale for each block of values.

After SwitchML. A block's scale is the power of two that all nodes' values lie below, so scaling is
exact and only rounding errs. Each node's integers leave room for all the others'.
"""

import torch

BLOCK = 256
FLOATS = torch.float32, torch.float16, torch.bfloat16
INTEGERS = {16: torch.int16, 32: torch.int32}

# Between these, every scale and its inverse is a normal float32. An exponent travels as one byte.
LEAST_EXPONENT, _GREATEST_EXPONENT = -80, 127
_UNFIT = 255


class FixedPoint:
    def __init__(self, bits: int, nodes: int) -> None:
        self.precision = bits - 1 - (nodes - 1).bit_length()
        """The bits of one node's integers, without the sign."""

    def exponents(self, blocks: torch.Tensor) -> torch.Tensor:
        """What this node's blocks need. All nodes must use the greatest of each."""
        peaks = torch.maximum(blocks.amax(1), -blocks.amin(1)).double()
        # The margin keeps rounding from reaching the next power of two.
        bounds = (peaks / (1 - 2.0**-self.precision)).clamp_(min=2.0 ** (LEAST_EXPONENT - 1))
        codes = torch.frexp(bounds).exponent - LEAST_EXPONENT
        return codes.where(bounds < 2.0**_GREATEST_EXPONENT, _UNFIT).to(torch.uint8)

    def scales(self, exponents: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor] | None:
        """From a value to an integer, and back. None if any is not finite."""
        if exponents.max() == _UNFIT:
            return None
        shifts = self.precision - LEAST_EXPONENT - exponents.to(torch.int64)
        # From its bits, since exp2() need not be exact, nor the same on every CPU.
        up = ((shifts + 1023) << 52).view(torch.float64).unsqueeze(1)
        return up.float(), (1 / up).float()


def quantize(blocks: torch.Tensor, up: torch.Tensor, out: torch.Tensor) -> None:
    """It overwrites the blocks."""
    out.copy_(blocks.mul_(up).round_())


def dequantize(sums: torch.Tensor, down: torch.Tensor, out: torch.Tensor) -> None:
    out.copy_(sums).mul_(down)
