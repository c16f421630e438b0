"""`paceline operator`."""

import logging
import os
import socket
from datetime import timedelta
from pathlib import Path
from typing import Annotated

import typer

from paceline.cli.failure import fail
from paceline.cli.instrumenting import InstrumentByDefault, LibraryImage, instrumentation


def operator(
    tls_cert: Annotated[Path, typer.Option(exists=True, help="The certificate that agents see.")],
    tls_key: Annotated[Path, typer.Option(exists=True, help="Its private key.")],
    agent_account: Annotated[
        str, typer.Option(metavar="NAMESPACE:NAME", help="The agents' service account.")
    ],
    watch: Annotated[
        list[str] | None, typer.Option(metavar="NAMESPACE", help="Only this one. By default, all.")
    ] = None,
    fabrics: Annotated[bool, typer.Option(help="Only one operator may keep the Fabrics.")] = True,
    address: Annotated[str | None, typer.Option(help="To listen on. By default, all.")] = None,
    report_port: Annotated[int, typer.Option(help="For the agents' reports.")] = 8443,
    metrics_port: Annotated[int, typer.Option(help="For /metrics, /healthz and /readyz.")] = 8080,
    frr_credentials: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Enables the frr driver, with its Secret.")
    ] = None,
    frr_allow: Annotated[
        list[str] | None, typer.Option(metavar="HOST[:PORT]", help="A switch that it may change.")
    ] = None,
    webhook_credentials: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Enables the webhook driver, likewise.")
    ] = None,
    aggregator_key: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The key that it shares with aggregators.")
    ] = None,
    prometheus_url: Annotated[
        str | None, typer.Option(metavar="URL", help="For the policies' guards and evidence.")
    ] = None,
    prometheus_credentials: Annotated[
        Path | None, typer.Option(metavar="DIR", help="It may hold `token` and `ca.crt`.")
    ] = None,
    prometheus_timeout: Annotated[float, typer.Option(min=0.1, help="In seconds.")] = 5,
    recordings: Annotated[
        Path, typer.Option(metavar="DIR", help="Where it keeps the jobs' recordings.")
    ] = Path("recordings"),
    recordings_last: Annotated[
        bool, typer.Option(help="That folder outlasts the operator's pod.")
    ] = False,
    recordings_mib: Annotated[int, typer.Option(min=1, help="For all jobs.")] = 512,
    recordings_job_mib: Annotated[int, typer.Option(min=1, help="For one job.")] = 128,
    breaker_jobs: Annotated[
        int, typer.Option(min=1, help="The breaker opens when this many jobs degrade,")
    ] = 5,
    breaker_percent: Annotated[
        int, typer.Option(min=0, max=100, help="if they are this much of all running jobs,")
    ] = 50,
    breaker_reverts: Annotated[
        int, typer.Option(min=1, help="or when this many jobs' remedies give no gain,")
    ] = 5,
    breaker_minutes: Annotated[int, typer.Option(min=1, help="within this time.")] = 30,
    instrument: InstrumentByDefault = False,
    library_image: LibraryImage = None,
    lease: Annotated[
        str | None, typer.Option(metavar="NAME", help="Act only while holding this Lease.")
    ] = None,
    label_leader: Annotated[
        bool, typer.Option(help="Label the pod $POD_ID as the leader, for the Service to select.")
    ] = False,
) -> None:
    """Run the operator until stopped. The chart runs this."""
    # Imported here because the Kubernetes client takes a second to load.
    import asyncio
    import resource

    import uvloop
    from kubernetes.aio.config import ConfigException

    from paceline.controller.aggregators import Aggregators
    from paceline.controller.cluster import Scope
    from paceline.controller.drivers import DriverSettings
    from paceline.controller.lease import LeaseLostError
    from paceline.controller.main import Settings, run_operator
    from paceline.controller.promql import Prometheus, PrometheusSettings
    from paceline.kube import ApiError
    from paceline.policy.breaker import BreakerLimits
    from paceline.recording.archive import Archive
    from paceline.server.certificate import Certificate

    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    for chatty in "kopf.objects", "httpx", "asyncssh":
        logging.getLogger(chatty).setLevel(logging.WARNING)
    try:
        certificate = Certificate(tls_cert, tls_key)
    except OSError as error:
        fail(f"{tls_cert} and {tls_key} are not a PEM certificate and its key: {error}")
    namespace, window = agent_account.partition(":")[0], timedelta(minutes=breaker_minutes)
    prometheus = PrometheusSettings(prometheus_url, prometheus_credentials, prometheus_timeout)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # a socket for each node
    try:
        settings = Settings(
            certificate=certificate,
            scope=Scope(tuple(watch or ()), fabrics),
            secret=tls_key.read_bytes(),
            drivers=DriverSettings(frr_credentials, tuple(frr_allow or ()), webhook_credentials),
            aggregators=Aggregators(aggregator_key, namespace),
            prometheus=Prometheus(prometheus),
            archive=Archive(recordings, recordings_mib * 2**20, recordings_job_mib * 2**20),
            recordings_last=recordings_last,
            breaker=BreakerLimits(breaker_jobs, breaker_percent / 100, breaker_reverts, window),
            library=instrumentation(library_image, instrument),
            namespace=namespace,
            agent_user=f"system:serviceaccount:{agent_account}",
            address=address,
            report_port=report_port,
            metrics_port=metrics_port,
            lease=lease,
            identity=os.environ.get("POD_ID") or f"{socket.gethostname()}_{os.getpid()}",
            label_leader=label_leader,
        )
        # asyncio's own loop keeps 256 KiB for each TLS connection.
        uvloop.run(run_operator(settings))
    except* asyncio.CancelledError:
        pass
    except* LeaseLostError as errors:
        fail(f"the operator stops, since {errors.exceptions[0]}")
    except* (ApiError, ConfigException, OSError) as errors:
        fail(f"the operator cannot start: {errors.exceptions[0]}")
