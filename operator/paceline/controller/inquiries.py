"""What the `paceline` command asks the operator itself, through the API server's proxy."""

import asyncio
import hmac

from aiohttp import web

from paceline import __version__, kube
from paceline.api.inquiry import (
    GRANT_HEADER,
    OVERVIEW_ROUTE,
    RECORDING_ROUTE,
    Overview,
    grant_for,
)
from paceline.api.job import RECORD_ANNOTATION
from paceline.controller.cluster import Cluster
from paceline.controller.dispatcher import Dispatcher
from paceline.controller.promql import Prometheus

_PROBE_PERIOD_S = 5.0


def inquiry_routes(
    cluster: Cluster, dispatcher: Dispatcher, prometheus: Prometheus, recordings_last: bool
) -> list[web.RouteDef]:
    began = cluster.now()

    async def overview(_: web.Request) -> web.Response:
        """It says little more than the metrics do."""
        answer = Overview(
            version=__version__,
            keeps_fabrics=cluster.scope.fabrics,
            silent_seconds=dispatcher.silences(),
            step_ms={
                uid: each.recent_steps_ms() for uid, each in dispatcher.jobs.reconcilers.items()
            },
            prometheus=prometheus.latest(Prometheus.PROBE, {}, _PROBE_PERIOD_S),
            interfaces=dispatcher.interfaces,
            recordings_last=recordings_last,
            recording_since=began,
        )
        return web.json_response(answer.to_manifest())

    async def recording(request: web.Request) -> web.StreamResponse:
        """The proxy does not say who asks. So the asker shows that it can annotate the job."""
        uid, token = request.match_info["uid"], request.headers.get(GRANT_HEADER, "")
        job, reconciler = cluster[kube.TRAINING_JOBS].get(uid), dispatcher.jobs.reconcilers.get(uid)
        grant = job["metadata"].get("annotations", {}).get(RECORD_ANNOTATION, "") if job else ""
        if not (reconciler and hmac.compare_digest(grant.encode(), grant_for(token).encode())):
            return web.Response(status=403, text="the job has no grant for this token")
        segments, response = await reconciler.recording(uid), web.StreamResponse()
        response.content_type = "application/gzip"
        await response.prepare(request)
        while (segment := await asyncio.to_thread(next, segments, None)) is not None:
            await response.write(segment)
        return response

    return [web.get(OVERVIEW_ROUTE, overview), web.get(f"{RECORDING_ROUTE}/{{uid}}", recording)]
