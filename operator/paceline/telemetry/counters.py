"""What NIC counters mean: their widths, how they wrap or stick, and what each is a sign of."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum

from paceline.wire.reports import NicAnomaly

Counters = Mapping[str, int | None]
"""None is unreadable, which is not zero."""


class Trouble(StrEnum):
    """The most telling first."""

    DOWN_TRAINED = "down-trained link"
    BAD_CABLE = "bad cable"
    SLOW_HOST = "slow host"
    LOSS = "loss"
    CONGESTION = "congestion"


@dataclass(frozen=True, kw_only=True)
class Port:
    device: str
    port: int | None = None
    """None for a plain interface."""
    model: str = ""
    """Its board and its link layer, where they are known."""
    rate_gbps: float | None = None
    tx_bytes: int | None = None
    rx_bytes: int | None = None
    counters: Counters = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.device if self.port is None else f"{self.device}:{self.port}"

    @property
    def saturated(self) -> list[str]:
        """Stuck at their highest value, where they look healthy."""
        return sorted(name for name, value in self.counters.items() if value in _ceilings(name))

    def with_traffic(self) -> "Port":
        """From the first of `_TRAFFIC` that it has, and that is not stuck."""
        known = {n: v for n, v in self.counters.items() if v is not None and v not in _ceilings(n)}

        def count(rows: Iterator[tuple[str, int]]) -> int | None:
            found = (
                ([known[n] for n in names.split() if n in known], unit) for names, unit in rows
            )
            return next((unit * sum(parts) for parts, unit in found if parts), None)

        sent = count((names, unit) for names, _, unit in _TRAFFIC)
        return replace(self, tx_bytes=sent, rx_bytes=count((n, unit) for _, n, unit in _TRAFFIC))


# Sent, received, and the bytes in a unit. The wire's counters come first: RDMA passes the kernel's
# by, and under SR-IOV a function's own leave out all the others' traffic.
_TRAFFIC = (
    ("tx_bytes_phy", "rx_bytes_phy", 1),  # NVIDIA mlx5
    ("tx_bytes.nic", "rx_bytes.nic", 1),  # Intel ice
    ("port_xmit_data", "port_rcv_data", 4),  # InfiniBand, Omni-Path, and most RoCE drivers
    ("port_xmit_data_64", "port_rcv_data_64", 4),
    (
        "tx_rdma_ucast_bytes tx_rdma_mcast_bytes",
        "rx_rdma_ucast_bytes rx_rdma_mcast_bytes",
        1,
    ),  # AMD
    ("ip4OutOctets ip6OutOctets", "ip4InOctets ip6InOctets", 1),  # Intel irdma and i40iw
    ("hw_tx_bytes_cnt", "hw_rx_bytes_cnt", 1),  # Alibaba erdma
    ("tx_bytes", "rx_bytes", 1),  # AWS EFA, Broadcom bnxt_re, and others
)
_SIGNS = {
    Trouble.BAD_CABLE: (
        "symbol_error port_rcv_errors link_error_recovery local_link_integrity_errors link_downed "
        "rx_icrc_encapsulated rx_crc_errors(_phy|.nic)? rx_(pcs_)?symbol_err(_phy)? "
        "link_down_events(_phy)? rx_fcs_err_frames rx_fec_uncorrectable_blocks "
        "illegal_bytes.nic mac_(local|remote)_faults.nic"
    ),
    Trouble.SLOW_HOST: (
        r"(rx_)?out_of_buffer tx_(prio\d|global)_pause(_duration)? tx_pause_storm_\w+_events "
        r"outbound_pci_stalled_(rd|wr)_events pfc_pri\d_tx_duration_us tx_(pfc|pause)_frames "
        r"tx_priority_\d_xoff.nic link_xoff_tx.nic rx_total_ring_discards rx_missed_errors "
        r"resp_rx_outof_buf frames_tx_(pripause|pri_\d|pause)"
    ),
    Trouble.LOSS: (
        "port_xmit_discards packet_seq_err local_ack_timeout_err implied_nak_seq_err "
        r"roce_adp_retrans out_of_sequence duplicate_request rx_discards_phy rx_prio\d_discards "
        "retrans_pkts retrans_timeout_events rx_drops impaired_remote_conn_events "
        "unresponsive_remote_events to_retransmits seq_err_naks_rcvd oos_drop_count "
        "rx_stat_discard rx_dropped.nic tx_dropped (tcp)?RetransSegs qdisc_drops "
        "tx_rdma_retx_pkts tx_rdma_ack_timeout req_rx_pkt_seq_err resp_rx_outouf_seq"
    ),
    Trouble.CONGESTION: (
        "port_xmit_wait rp_cnp_handled np_cnp_sent np_ecn_marked_roce_packets cnp(Handled|Sent) "
        r"rx_(prio\d|global)_pause(_duration)? pfc_pri\d_rx_duration_us rx_(pfc|pause)_frames "
        r"rx_priority_\d_xoff.nic link_xoff_rx.nic (bw_in|bw_out|pps)_allowance_exceeded "
        r"qdisc_overlimits (rx|tx)_rdma_cnp_pkts rx_rdma_ecn_pkts frames_rx_(pripause|pri_\d|pause)"
    ),
}
_PATTERNS = {trouble: re.compile("|".join(names.split())) for trouble, names in _SIGNS.items()}
_LEAST_PER_SECOND = {Trouble.BAD_CABLE: 0.0, Trouble.LOSS: 1.0}
_LEAST_EVENTS_PER_SECOND, _LEAST_PAUSED_SHARE = 10.0, 0.02

# InfiniBand's own counters stop at their highest value.
_STICKING_BITS = {
    4: "local_link_integrity_errors excessive_buffer_overrun_errors",
    8: "link_downed link_error_recovery port_rcv_constraint_errors port_xmit_constraint_errors",
    16: "symbol_error port_rcv_errors port_xmit_discards port_rcv_remote_physical_errors "
    "port_rcv_switch_relay_errors VL15_dropped",
    32: "port_xmit_wait port_xmit_data port_rcv_data port_xmit_packets port_rcv_packets",
}
_STICKS_AT = {name: 2**bits - 1 for bits, names in _STICKING_BITS.items() for name in names.split()}
_USED_SHARE, _USED_BYTES_PER_SECOND = 0.1, 10_000


def trouble_of(counter: str) -> Trouble | None:
    return next((trouble for trouble, names in _PATTERNS.items() if names.fullmatch(counter)), None)


def increase(name: str, before: int | None, after: int | None) -> int | None:
    """None if it cannot be known: the counter is unreadable, stuck, or was reset."""
    if before is None or after is None or before in _ceilings(name):
        return None
    if after >= before:
        return after - before
    wrapped = name not in _STICKS_AT and after < 2**30 and 3 * 2**30 < before < 2**32
    return after + 2**32 - before if wrapped else None


def bytes_per_second(before: Port, after: Port, seconds: float) -> tuple[float, float]:
    """Sent, then received."""
    sent = increase("bytes", before.tx_bytes, after.tx_bytes)
    received = increase("bytes", before.rx_bytes, after.rx_bytes)
    return (sent or 0) / seconds, (received or 0) / seconds


def anomalies(
    before: Sequence[Port], after: Sequence[Port], seconds: float, best_gbps: Mapping[str, float]
) -> list[NicAnomaly]:
    """Of the ports that carry the node's traffic. `best_gbps` is each port's own past rate."""
    earlier = {port.name: port for port in before}
    traffic = {
        port.name: sum(bytes_per_second(earlier[port.name], port, seconds))
        for port in after
        if port.name in earlier
    }
    busy = [port for port in after if traffic.get(port.name, 0) >= _USED_BYTES_PER_SECOND]
    # Where RDMA ports are busy, they carry the job, and plain interfaces something else.
    busy = [port for port in busy if port.port is not None] or busy
    least = _USED_SHARE * max((traffic[port.name] for port in busy), default=0)
    used = [port for port in busy if traffic[port.name] >= least]

    found: list[NicAnomaly] = []
    for port in used:
        # Two of one rate are more likely a storage network than two faults.
        like = [p.rate_gbps or 0 for p in used if p.model and p.model == port.model]
        siblings = like if like.count(port.rate_gbps or 0) == 1 else ()
        found += _down_trained(port, max((best_gbps.get(port.name, 0), *siblings)))
        found += _moving_counters(earlier[port.name], port, seconds)
    order = list(Trouble)
    return sorted(found, key=lambda s: (order.index(Trouble(s.trouble)), -s.per_second))


def _down_trained(port: Port, best_gbps: float) -> Iterator[NicAnomaly]:
    """A narrow link is a fault only if it is slower than it was, or than its like."""
    if port.rate_gbps and port.rate_gbps < best_gbps:
        evidence = f"a down-trained link ({port.rate_gbps:g} Gb/s against {best_gbps:g})"
        trouble = Trouble.DOWN_TRAINED
        yield NicAnomaly(
            port=port.name, trouble=trouble, counter="rate", per_second=1, evidence=evidence
        )


def _moving_counters(before: Port, after: Port, seconds: float) -> Iterator[NicAnomaly]:
    for name, value in after.counters.items():
        rise = increase(name, before.counters.get(name), value)
        if not rise or not (trouble := trouble_of(name)):
            continue
        rate = rise / seconds
        least, how = (
            _LEAST_PER_SECOND.get(trouble, _LEAST_EVENTS_PER_SECOND),
            f"up {rate:,.1f} a second",
        )
        if "duration" in name:  # in microseconds
            least, how = _LEAST_PAUSED_SHARE * 1e6, f"at {rate / 1e6:.0%} of the time"
        if rate >= least:
            evidence = f"signs of {'a ' * (' ' in trouble)}{trouble} ({name} {how})"
            yield NicAnomaly(
                port=after.name, trouble=trouble, counter=name, per_second=rate, evidence=evidence
            )


def _ceilings(name: str) -> tuple[int, ...]:
    return (_STICKS_AT[name], 2**64 - 1) if name in _STICKS_AT else (2**64 - 1,)
