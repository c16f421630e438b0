"""The operator's certificate, which may be replaced while it runs."""

import asyncio
import logging
import ssl
from pathlib import Path

log = logging.getLogger(__name__)

_LOOK_EVERY_S = 2.0


class Certificate:
    def __init__(self, chain: Path, key: Path) -> None:
        """Raises OSError unless they are a certificate and its key."""
        self._files, self.context = (chain, key), _server_context()
        self._seen = self._read()
        self.context.load_cert_chain(chain, key)

    async def keep_up(self) -> None:
        while True:
            await asyncio.sleep(_LOOK_EVERY_S)
            self.refresh()

    def refresh(self) -> None:
        """New connections get a new pair. Half of one changes nothing."""
        try:
            if (content := self._read()) == self._seen:
                return
            self._seen = content
            _server_context().load_cert_chain(*self._files)
            self.context.load_cert_chain(*self._files)
        except OSError as error:
            log.warning("Keeping the certificate in use, as the new one will not load: %s", error)
        else:
            log.info("Serving the new certificate in %s", self._files[0])

    def _read(self) -> list[bytes]:
        return [file.read_bytes() for file in self._files]


def _server_context() -> ssl.SSLContext:
    return ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
