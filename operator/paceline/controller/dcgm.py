"""What NVIDIA's DCGM exporter says of a slow pod's GPUs, where Prometheus has that."""

from collections import defaultdict
from statistics import median_high

from paceline.api.diagnosis import Gpu, Throttle
from paceline.api.queries import expand
from paceline.controller.promql import Series

_CLOCK, _TEMPERATURE = "DCGM_FI_DEV_SM_CLOCK", "DCGM_FI_DEV_GPU_TEMP"
_REASONS = "DCGM_FI_DEV_CLOCK_THROTTLE_REASONS", "DCGM_FI_DEV_CLOCKS_EVENT_REASONS"
# As NVML numbers them.
_BITS = {
    0x04: Throttle.POWER_CAP,
    0x08: Throttle.HARDWARE_SLOWDOWN,
    0x60: Throttle.THERMAL,
    0x80: Throttle.POWER_BRAKE,
}
_CLEARLY_SLOWER = 0.95


def query_for(namespace: str, pod: str) -> str:
    """Prometheus renames the exporter's labels, unless it is told to honour them."""
    selectors = (
        f'{{__name__="{name}", {prefix}namespace=$namespace, {prefix}pod=$pod}}'
        for name in (_CLOCK, _TEMPERATURE, *_REASONS)
        for prefix in ("", "exported_")
    )
    # `or` goes by labels alone, so each name is kept in one.
    named = (f'label_replace({each}, "field", "$1", "__name__", "(.*)")' for each in selectors)
    return expand(" or ".join(named), {"namespace": namespace, "pod": pod})


def slowest_gpu(series: Series) -> Gpu | None:
    """None if several are alike, since the finding does not say which is the slow rank's."""
    by_gpu = defaultdict[str, dict[str, int]](dict)
    for labels, value in series:
        by_gpu[labels.get("gpu", "")][labels.get("field", "")] = round(value)
    clocks = {gpu: own[_CLOCK] for gpu, own in by_gpu.items() if gpu and _CLOCK in own}
    if not clocks:
        return None
    index = min(clocks, key=clocks.__getitem__)
    others = [mhz for gpu, mhz in clocks.items() if gpu != index]
    if others and clocks[index] > _CLEARLY_SLOWER * median_high(others):
        return None
    bits = max(by_gpu[index].get(name, 0) for name in _REASONS)
    return Gpu(
        index=index,
        clock_mhz=clocks[index],
        peers_mhz=median_high(others) if others else None,
        celsius=by_gpu[index].get(_TEMPERATURE),
        throttled_by=tuple(reason for mask, reason in _BITS.items() if bits & mask),
    )
