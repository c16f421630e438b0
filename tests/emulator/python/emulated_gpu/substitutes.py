"""CUDA kernels that have no like on the CPU, spelled out in operators that have."""

import torch
from torch._decomp import get_decompositions

aten = torch.ops.aten

# The CPU has no fused RMS norm, and no softmax from half to single precision, which autocast uses.
_DECOMPOSED = [
    aten._fused_rms_norm_backward.default,
    aten._log_softmax.default,
    aten._log_softmax_backward_data.default,
    aten._softmax.default,
    aten._softmax_backward_data.default,
]


def by_operator():
    return get_decompositions(_DECOMPOSED) | {
        aten.native_dropout.default: _dropout,
        aten.batch_norm_stats.default: _batch_norm_stats,
        aten.batch_norm_gather_stats_with_counts.default: _batch_norm_gather_stats,
        aten.batch_norm_elemt.default: _batch_norm_forward,
        aten.batch_norm_backward_reduce.default: _batch_norm_backward_sums,
        aten.batch_norm_backward_elemt.default: _batch_norm_backward,
    }


def _dropout(values, probability, train):
    """Dropout from the device's generator. The CPU's kernel would draw from the host's."""
    if train is False:
        return values.clone(), torch.ones_like(values, dtype=torch.bool)
    kept = torch.empty_like(values).bernoulli_(1 - probability)
    return values * kept / (1 - probability), kept.bool()


# The five kernels of SyncBatchNorm. Channels are dimension 1, and statistics are kept in at least
# single precision.


def _batch_norm_stats(values, eps):
    variance, mean = torch.var_mean(_widened(values), _all_but_channels(values), correction=0)
    return mean, torch.rsqrt(variance + eps)


def _batch_norm_gather_stats(_, means, invstds, running_mean, running_var, momentum, eps, counts):
    """Combines the ranks' statistics, which come one rank a row."""
    counts = _widened(counts).unsqueeze(1)
    total = counts.sum()
    mean = (means * counts).sum(0) / total
    variances = torch.where(counts > 0, invstds**-2 - eps, 0)
    variance = ((variances + (means - mean) ** 2) * counts).sum(0) / total
    if running_mean is not None:
        running_mean.lerp_(mean.to(running_mean.dtype), momentum)
    if running_var is not None:
        unbiased = variance * total / (total - 1)
        running_var.lerp_(unbiased.to(running_var.dtype), momentum)
    return mean, torch.rsqrt(variance + eps)


def _batch_norm_forward(values, weight, bias, mean, invstd, _eps):
    result = (values - _by_channel(mean, values)) * _by_channel(invstd, values)
    if weight is not None:
        result = result * _by_channel(weight, values)
    if bias is not None:
        result = result + _by_channel(bias, values)
    return result.to(values.dtype)


def _batch_norm_backward_sums(gradient, values, mean, invstd, weight, *_wanted):
    dimensions = _all_but_channels(values)
    gradient_sum = _widened(gradient).sum(dimensions)
    product_sum = (gradient * (values - _by_channel(mean, values))).sum(dimensions)
    dtype = values.dtype if weight is None else weight.dtype
    weight_gradient = (product_sum * invstd).to(dtype)
    bias_gradient = gradient_sum.to(dtype, copy=True)
    return gradient_sum, product_sum, weight_gradient, bias_gradient


def _batch_norm_backward(gradient, values, mean, invstd, weight, gradient_sum, product_sum, counts):
    total = counts.sum()
    through_mean = _by_channel(gradient_sum / total, values)
    slope = _by_channel(invstd**2 * product_sum / total, values)
    through_variance = (values - _by_channel(mean, values)) * slope
    scale = invstd if weight is None else invstd * weight
    result = (gradient - through_mean - through_variance) * _by_channel(scale, values)
    return result.to(values.dtype)


def _widened(tensor):
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _all_but_channels(values):
    return [0, *range(2, values.dim())]


def _by_channel(vector, values):
    """The vector, shaped to broadcast along the channels of `values`."""
    return vector.view(-1, *[1] * (values.dim() - 2))
