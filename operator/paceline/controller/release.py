"""Asks the running operator to restore every path, as it must before it is uninstalled."""

import asyncio
from datetime import UTC, datetime, timedelta

from paceline import kube
from paceline.api.fabric import RELEASE_ANNOTATION, RESTORE_FINALIZER, Fabric
from paceline.kube import ApiError, Kube

# It lapses, so that an uninstall that is given up leaves no Fabric switched off.
_LEASE = timedelta(minutes=1)
_PATIENCE = timedelta(seconds=90)


async def read_fabrics(api: Kube, name: str | None) -> list[Fabric]:
    try:
        bodies = (await api.list_all(kube.FABRICS, ""))["items"]
    except ApiError as error:
        if error.status == 404:
            raise ApiError(404, "Paceline's CRDs are not installed in this cluster") from None
        raise
    fabrics = [Fabric.model_validate(b) for b in bodies if name in (None, b["metadata"]["name"])]
    if name and not fabrics:
        raise ApiError(404, f"there is no Fabric {name}")
    return fabrics


async def release_fabrics(api: Kube, name: str | None) -> list[Fabric]:
    give_up_at = datetime.now(UTC) + _PATIENCE
    while True:
        until = (datetime.now(UTC) + _LEASE).isoformat(timespec="seconds")
        for fabric in await read_fabrics(api, name):
            await api.annotate(kube.FABRICS, fabric.to_manifest(), RELEASE_ANNOTATION, until)
        fabrics = await read_fabrics(api, name)
        if not (waiting := [fabric for fabric in fabrics if not _let_go(fabric)]):
            return fabrics
        if datetime.now(UTC) > give_up_at:
            ready = waiting[0].status.condition("Ready")
            cause = ready.message if ready and ready.status == "False" else "Is the operator up?"
            raise ApiError(None, f"Fabric {waiting[0].metadata.name} is not restored. {cause}")
        await asyncio.sleep(1)


def _let_go(fabric: Fabric) -> bool:
    return fabric.status.restored and RESTORE_FINALIZER not in fabric.metadata.finalizers
