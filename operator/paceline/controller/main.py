"""Starts the operator: kopf's watches, the report endpoint, and health and metrics."""

import asyncio
import contextlib
import gc
import itertools
import logging
import ssl
from collections.abc import AsyncIterator
from typing import Any

import kopf
from aiohttp import web
from prometheus_client.aiohttp import make_aiohttp_handler

from paceline.controller.aggregators import Aggregators
from paceline.controller.brakes import Brakes
from paceline.controller.cluster import Cluster, Scope
from paceline.controller.cluster_state import ClusterStateReader
from paceline.controller.dispatcher import Dispatcher
from paceline.controller.drivers import DriverSettings
from paceline.controller.fabric import FabricReconciler
from paceline.controller.fabrics import Fabrics
from paceline.controller.inquiries import inquiry_routes
from paceline.controller.job import JobReconciler
from paceline.controller.promql import Prometheus
from paceline.kube import ApiError, Kind, Kube
from paceline.policy.breaker import BreakerLimits
from paceline.recording.archive import Archive
from paceline.server.auth import NodeAuthenticator
from paceline.server.certificate import Certificate
from paceline.server.reports import report_app
from paceline.workload.instrumentation import Instrumentation

log = logging.getLogger(__name__)

_RESYNC_S = 120.0
_BACKLOG = 4096  # after a restart, every agent connects in the same second
_YOUNG_COLLECTED_EVERY_S, _YOUNG_COLLECTIONS_TO_A_FULL_ONE = 10.0, 12
_RETRIES_S = (1, 1, 2, *[3] * 20)


async def run_operator(
    *,
    certificate: Certificate,
    scope: Scope,
    secret: bytes,
    drivers: DriverSettings,
    aggregators: Aggregators,
    prometheus: Prometheus,
    archive: Archive,
    breaker: BreakerLimits,
    library: Instrumentation,
    namespace: str,
    agent_user: str,
    address: str | None,
    report_port: int,
    metrics_port: int,
) -> None:
    """The probes' keys are made from `secret`, which should outlast the process."""
    async with contextlib.AsyncExitStack() as stack:
        stack.callback(asyncio.create_task(_collect_garbage()).cancel)
        watching = asyncio.Event()
        await stack.enter_async_context(_serving(_status_app(watching), address, metrics_port))
        api = await Kube.connect()
        stack.push_async_callback(api.close)
        cluster = Cluster(api, scope)
        fabrics = Fabrics(cluster, lambda: FabricReconciler(cluster, drivers, aggregators, secret))
        brakes = Brakes(cluster, namespace, breaker)
        lookout = ClusterStateReader(cluster, brakes, prometheus)
        dispatcher = Dispatcher(
            cluster, fabrics, lambda: JobReconciler(cluster, aggregators, lookout, archive, library)
        )
        stack.push_async_callback(dispatcher.stop)

        # Nothing is decided before everything is listed: a remedy that is not yet known would
        # look like one to withdraw.
        await cluster.list_everything()
        await brakes.refresh()
        dispatcher.wake_all()
        for chore in _keep_resyncing(cluster, dispatcher), brakes.keep_up(), certificate.keep_up():
            stack.callback(asyncio.create_task(chore).cancel)
        reports = report_app(NodeAuthenticator(api, agent_user), dispatcher.on_report)
        reports.add_routes(inquiry_routes(cluster, dispatcher, prometheus))
        await stack.enter_async_context(
            _serving(reports, address, report_port, certificate.context)
        )
        await _watch(dispatcher, scope, watching)


async def _watch(dispatcher: Dispatcher, scope: Scope, ready: asyncio.Event) -> None:
    """Only event handlers are used. kopf's others add finalizers, or copy the spec around."""
    registry, settings = kopf.OperatorRegistry(), kopf.OperatorSettings()
    settings.scanning.disabled = True  # it would need the right to list CRDs and namespaces
    settings.posting.enabled = False
    settings.networking.error_backoffs = _RETRIES_S
    kopf.on.login(registry=registry)(_login)

    def watch(kind: Kind, label_selector: str) -> None:
        @kopf.on.event(kind.api_version, kind.plural, id=kind.plural, registry=registry)
        async def handle(event: kopf.RawEvent, **_: Any) -> None:
            dispatcher.on_event(kind, dict(event["object"]), deleted=event["type"] == "DELETED")

        if label_selector:
            settings.watching.label_selectors[kind.api_version, kind.plural] = label_selector

    for kind, label_selector in scope.watched.items():
        watch(kind, label_selector)
    await kopf.operator(
        registry=registry,
        settings=settings,
        clusterwide=not scope.namespaces,
        namespaces=scope.namespaces,
        standalone=True,
        ready_flag=ready,
    )


def _login(**kwargs: Any) -> kopf.ConnectionInfo | None:
    return kopf.login_with_service_account(**kwargs) or kopf.login_with_kubeconfig(**kwargs)


async def _keep_resyncing(cluster: Cluster, dispatcher: Dispatcher) -> None:
    while True:
        await asyncio.sleep(_RESYNC_S)
        try:
            await cluster.list_everything()
            dispatcher.wake_all()
        except ApiError as error:
            log.warning("Could not list the cluster's objects again: %s", error)


async def _collect_garbage() -> None:
    """Mostly by the clock. Reports make many objects and few cycles, so Python's own counts would
    have a busy operator walk its caches all the time, and higher ones let a quiet one swell.
    """
    gc.freeze()
    gc.set_threshold(100_000, 20, 20)
    for turn in itertools.count(1):
        await asyncio.sleep(_YOUNG_COLLECTED_EVERY_S)
        gc.collect(1 if turn % _YOUNG_COLLECTIONS_TO_A_FULL_ONE else 2)


def _status_app(watching: asyncio.Event) -> web.Application:
    async def alive(_: web.Request) -> web.Response:
        return web.Response(text="ok")

    async def ready(_: web.Request) -> web.Response:
        return web.Response(text="ok") if watching.is_set() else web.Response(status=503)

    app = web.Application()
    app.router.add_get("/healthz", alive)
    app.router.add_get("/readyz", ready)
    app.router.add_get("/metrics", make_aiohttp_handler())
    return app


@contextlib.asynccontextmanager
async def _serving(
    app: web.Application, address: str | None, port: int, tls: ssl.SSLContext | None = None
) -> AsyncIterator[None]:
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=2)
    await runner.setup()
    try:
        await web.TCPSite(runner, address, port, ssl_context=tls, backlog=_BACKLOG).start()
        yield
    finally:
        await runner.cleanup()
