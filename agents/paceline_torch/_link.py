"""One end of the link to a neighbouring stage, and which transport carries it."""

import json
import logging
from dataclasses import asdict
from typing import NamedTuple

import torch.distributed as dist

from paceline.wire.directive import Directive
from paceline.wire.records import Delegation
from paceline_torch._agreement import swap
from paceline_torch._delegation.interfaces import INTERFACES_ENV, Interface, usable_interfaces
from paceline_torch._delegation.routes import Dialler, Listener, Offer, Switchboard
from paceline_torch._layout import Layout
from paceline_torch._transports.base import Transport
from paceline_torch._transports.delegated import DelegatedTransport

log = logging.getLogger("paceline")

_CONNECT_S = 6.0
_OFFER_BYTES = 4096


class Carrier(NamedTuple):
    """What both ends have settled on."""

    delegate: DelegatedTransport | None = None
    unreachable: bool = False
    """Delegation was asked for, and no connection could be made."""
    pinned: bool = False
    """Delegation is no longer asked for, but the direct transport's path may be dead."""


class Link:
    direct: Transport

    def __init__(self, layout: Layout, peer_stage: int) -> None:
        self._layout, self.peer_stage = layout, peer_stage
        self.number = min(layout.stage, peer_stage)
        self._peer = layout.ranks[peer_stage]
        self._name = f"the delegated link to rank {self._peer}"
        self._in_force = self._latest = Carrier()

    @property
    def transport(self) -> Transport:
        return self._in_force.delegate or self.direct

    @property
    def delegation(self) -> Delegation:
        delegate, unreachable, pinned = self._in_force
        if delegate:
            return "FailedOver" if pinned or delegate.channel.failed_over else "On"
        return "Unreachable" if unreachable else "Off"

    def prepare(self, directive: Directive, control: dist.ProcessGroup) -> Carrier:
        """In the background, while the peer does the same. Nothing changes until `switch`."""
        wanted = self._layout.ranks[self.number] in directive.delegated_links
        delegate = self._latest.delegate
        if wanted and not delegate:
            self._latest = self._connect(control)
        elif delegate and not wanted:
            troubled = delegate.channel.failed_over or delegate.channel.cut_off
            pinned = any(self._opinions(control, troubled))
            self._latest = Carrier(delegate, pinned=True) if pinned else Carrier()
        elif not wanted:
            self._latest = Carrier()
        return self._latest

    def switch(self, carrier: Carrier) -> None:
        """Both ends must do so before the same step."""
        before, self._in_force = self._in_force.delegate, carrier
        if before and before is not carrier.delegate:
            before.close()

    def _connect(self, control: dist.ProcessGroup) -> Carrier:
        layout, interfaces = self._layout, usable_interfaces()
        switchboard: Switchboard
        if layout.stage < self.peer_stage:
            switchboard = listener = Listener(interfaces)
            swap(control, self._peer, json.dumps(asdict(listener.offer)).encode(), _OFFER_BYTES)
        else:
            fields = json.loads(swap(control, self._peer, b"", _OFFER_BYTES))
            doors = [(Interface(*interface), port) for interface, port in fields.pop("doors")]
            switchboard = Dialler(interfaces, Offer(doors, **fields))

        window = layout.shape.max_activations[self.number]
        timeout_s = layout.timeout.total_seconds()
        delegate = DelegatedTransport(switchboard, self._name, window, layout.device, timeout_s)
        if all(self._opinions(control, delegate.channel.await_connection(_CONNECT_S))):
            return Carrier(delegate)
        delegate.close()
        log.warning(
            "The link to rank %d stays direct: none of %s reaches it. %s picks the interfaces.",
            self._peer,
            [interface.name for interface in interfaces],
            INTERFACES_ENV,
        )
        return Carrier(unreachable=True)

    def _opinions(self, control: dist.ProcessGroup, own: bool) -> tuple[bool, bool]:
        return own, bool(swap(control, self._peer, b"y" * own, 1))
