"""One end of the link to a neighbouring rank, and whether it is delegated."""

import logging
from functools import partial
from typing import NamedTuple

from paceline.wire.directive import Directive, DirectiveError
from paceline.wire.records import Delegation
from paceline_torch._agreement.ballot import Ballot
from paceline_torch._descriptors import check_descriptors
from paceline_torch._plugins.pipeline.delegation import DelegatedTransport
from paceline_torch._plugins.pipeline.layout import Layout
from paceline_torch._transport.interfaces import INTERFACES_ENV, usable_interfaces
from paceline_torch._transport.window import DESCRIPTORS

log = logging.getLogger("paceline")

_CONNECT_S = 6.0


class Carrier(NamedTuple):
    """What both ends have settled on."""

    delegate: DelegatedTransport | None = None
    unreachable: bool = False
    """Delegation was asked for, and no connection could be made."""
    pinned: bool = False
    """Delegation is no longer asked for, but the direct transport's path may be dead."""


class Link:
    def __init__(self, layout: Layout, number: int) -> None:
        self._layout, self.number = layout, number
        self.peer = layout.ranks[layout.neighbours[number]]
        self.carrier = Carrier()

    @property
    def delegation(self) -> Delegation:
        delegate, unreachable, pinned = self.carrier
        if delegate:
            return "FailedOver" if pinned or delegate.outgoing.failed_over else "On"
        return "Unreachable" if unreachable else "Off"

    def prepare(self, directive: Directive, ballot: Ballot) -> Carrier:
        """Settles on a carrier with the peer, in the background. Nothing changes until `switch`."""
        delegate = self.carrier.delegate
        if self._layout.ranks[self.number] in directive.delegated_links:
            return self.carrier if delegate else self._connect(ballot)
        if not delegate:
            return Carrier()
        troubled = delegate.outgoing.failed_over or not delegate.outgoing.is_connected
        return (
            Carrier(delegate, pinned=True)
            if any(self._both(ballot, "troubled", troubled))
            else Carrier()
        )

    def switch(self, carrier: Carrier) -> None:
        """Puts the carrier in force. Both ends must do so before the same step."""
        before, self.carrier = self.carrier, carrier
        self.discard(before)

    def discard(self, carrier: Carrier) -> None:
        if carrier.delegate and carrier.delegate is not self.carrier.delegate:
            carrier.delegate.close()

    def _connect(self, ballot: Ballot) -> Carrier:
        if not all(self._both(ballot, "room", self._has_descriptors())):
            return Carrier(unreachable=True)
        layout = self._layout
        interfaces = usable_interfaces("nccl" if layout.device.type == "cuda" else "gloo")
        swap = partial(ballot.swap, "offer", self.peer)
        name = f"the delegated link to rank {self.peer}"
        window = layout.shape.microbatches * layout.shape.transfers_over(self.number)
        delegate = DelegatedTransport(interfaces, swap, name, window, layout.device)
        if all(self._both(ballot, "connected", delegate.outgoing.await_connection(_CONNECT_S))):
            return Carrier(delegate)
        delegate.close()
        log.warning(
            "The link to rank %d stays direct: none of %s reaches it. %s picks the interfaces.",
            self.peer,
            [interface.name for interface in interfaces],
            INTERFACES_ENV,
        )
        return Carrier(unreachable=True)

    def _has_descriptors(self) -> bool:
        try:
            check_descriptors(DESCRIPTORS)
        except DirectiveError as reason:
            log.warning("The link to rank %d stays direct (%s).", self.peer, reason)
            return False
        return True

    def _both(self, ballot: Ballot, question: str, own: bool) -> tuple[bool, bool]:
        """This end's answer to the question, and the peer's."""
        return own, ballot.swap(question, self.peer, str(own)) == str(True)
