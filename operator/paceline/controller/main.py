"""Starts the operator: kopf's watches, the report endpoint, and health and metrics."""

import asyncio
import contextlib
import logging
import signal
import ssl
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import kopf
from aiohttp import web
from prometheus_client.aiohttp import make_aiohttp_handler

from paceline import kube
from paceline.controller.aggregators import Aggregators
from paceline.controller.brakes import Brakes
from paceline.controller.cluster import Cluster, Scope
from paceline.controller.cluster_state import ClusterStateReader
from paceline.controller.dispatcher import Dispatcher
from paceline.controller.drivers import DriverSettings
from paceline.controller.fabric import FabricReconciler
from paceline.controller.inquiries import inquiry_routes
from paceline.controller.job import JobReconciler, Roster
from paceline.controller.lease import Lease
from paceline.controller.memory import collect_garbage, tune_malloc
from paceline.controller.nodes import NodeKeeper
from paceline.controller.promql import Prometheus
from paceline.controller.worker import Workers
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
_RETRIES_S = (1, 1, 2, *[3] * 20)


@dataclass(frozen=True, kw_only=True)
class Settings:
    certificate: Certificate
    scope: Scope
    secret: bytes
    """The probes' keys are made from it, so it should outlast the process."""
    drivers: DriverSettings
    aggregators: Aggregators
    prometheus: Prometheus
    archive: Archive
    recordings_last: bool
    breaker: BreakerLimits
    library: Instrumentation
    namespace: str
    agent_user: str
    address: str | None
    report_port: int
    metrics_port: int
    lease: str | None
    identity: str
    label_leader: bool


async def run_operator(settings: Settings) -> None:
    """Until it is cancelled, or any of its tasks dies. /healthz then fails with the process."""
    this_task = asyncio.current_task()
    assert this_task, "a coroutine runs in a task"
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, this_task.cancel)
    # While a thread decides, the event loop waits this long after each call on a socket.
    sys.setswitchinterval(0.001)
    tune_malloc()
    async with contextlib.AsyncExitStack() as stack:
        api = await stack.enter_async_context(_connection())
        lease, watching = None, asyncio.Event()
        if settings.lease:
            own_api = await stack.enter_async_context(_connection())
            lease = Lease(own_api, settings.namespace, settings.lease, settings.identity)
            stack.push_async_callback(lease.release)
            api.may_write = lambda: lease.held

        def ready() -> bool:
            return watching.is_set() or bool(lease and lease.leader_is_alive)

        await stack.enter_async_context(
            _serving(_status_app(ready), settings.address, settings.metrics_port)
        )
        if lease:
            await lease.acquire()
        async with asyncio.TaskGroup() as tasks:
            if lease:
                tasks.create_task(lease.keep_renewing())
            await _lead(Cluster(api, settings.scope), lease, settings, tasks, watching)
            raise asyncio.CancelledError  # kopf has had a signal. This ends the other tasks


async def _lead(
    cluster: Cluster,
    lease: Lease | None,
    settings: Settings,
    tasks: asyncio.TaskGroup,
    watching: asyncio.Event,
) -> None:
    brakes, roster = Brakes(cluster, settings.namespace, settings.breaker), Roster()
    state, aggregators = (
        ClusterStateReader(cluster, brakes, settings.prometheus),
        settings.aggregators,
    )

    def job() -> JobReconciler:
        return JobReconciler(
            cluster, roster, aggregators, state, settings.archive, settings.library
        )

    def fabric() -> FabricReconciler:
        return FabricReconciler(cluster, settings.drivers, aggregators, settings.secret)

    jobs = Workers(cluster, kube.TRAINING_JOBS, job, tasks, longest_retry_s=15)
    fabrics = Workers(cluster, kube.FABRICS, fabric, tasks, longest_retry_s=1)
    dispatcher = Dispatcher(cluster, jobs, fabrics, roster)

    # Nothing is decided before everything is listed, since a remedy that is not yet known would
    # look like one to withdraw.
    await cluster.list_everything()
    await asyncio.to_thread(settings.archive.read_folder)  # the last leader may have shared it
    await brakes.refresh()
    dispatcher.wake_all()
    for chore in (
        _keep_resyncing(cluster, dispatcher),
        brakes.keep_up(),
        NodeKeeper(cluster).keep_up(),
        settings.certificate.keep_up(),
        collect_garbage(),
    ):
        tasks.create_task(chore)

    authenticator = NodeAuthenticator(cluster.api, settings.agent_user)
    reports = report_app(authenticator, dispatcher.on_report, lambda: not (lease and lease.expired))
    reports.add_routes(
        inquiry_routes(cluster, dispatcher, settings.prometheus, settings.recordings_last)
    )
    async with _serving(
        reports, settings.address, settings.report_port, settings.certificate.context
    ):
        if lease and settings.label_leader:
            await lease.label_leader()
        await _watch(dispatcher, cluster.scope, watching, lease.release if lease else None)


async def _watch(
    dispatcher: Dispatcher,
    scope: Scope,
    ready: asyncio.Event,
    on_stop: Callable[[], Awaitable[None]] | None,
) -> None:
    """Only event handlers are used. kopf's others add finalizers, or copy the spec around."""
    registry, settings = kopf.OperatorRegistry(), kopf.OperatorSettings()
    settings.scanning.disabled = True  # it would need the right to list CRDs and namespaces
    settings.posting.enabled = False
    settings.networking.error_backoffs = _RETRIES_S
    kopf.on.login(registry=registry)(_login)

    @kopf.on.cleanup(registry=registry)
    async def stop(**_: Any) -> None:
        if on_stop:  # at once, since kopf goes on to wait some seconds for other tasks
            await on_stop()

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


def _status_app(is_ready: Callable[[], bool]) -> web.Application:
    async def alive(_: web.Request) -> web.Response:
        return web.Response(text="ok")

    async def ready(_: web.Request) -> web.Response:
        return web.Response(text="ok") if is_ready() else web.Response(status=503)

    app = web.Application()
    app.router.add_get("/healthz", alive)
    app.router.add_get("/readyz", ready)
    app.router.add_get("/metrics", make_aiohttp_handler())
    return app


@contextlib.asynccontextmanager
async def _connection() -> AsyncIterator[Kube]:
    api = await Kube.connect()
    try:
        yield api
    finally:
        await api.close()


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
