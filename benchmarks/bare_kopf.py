"""The least operator that makes a TrainingJob's objects: the baseline of `make bench-scale`."""

import asyncio
from typing import Any

import kopf

from paceline import kube
from paceline.api import TrainingJob
from paceline.api.base import API_VERSION
from paceline.workload import render


async def main() -> None:
    api, settings = await kube.Kube.connect(), kopf.OperatorSettings()
    settings.scanning.disabled, settings.posting.enabled = True, False
    kopf.on.login()(kopf.login_with_kubeconfig)

    @kopf.on.create(API_VERSION, TrainingJob.plural)
    async def create(body: kopf.Body, patch: kopf.Patch, **_: Any) -> None:
        job = TrainingJob.model_validate(dict(body))
        await api.create(kube.SERVICES, render.service(job))
        await api.create(kube.JOBS, render.indexed_job(job))
        patch.status["phase"] = "Pending"

    await kopf.operator(settings=settings, clusterwide=True, standalone=True)


if __name__ == "__main__":
    import uvloop

    asyncio.Runner(loop_factory=uvloop.new_event_loop).run(main())
