"""A user's way into Paceline's objects, and to the operator behind them."""

import contextlib
import logging
import os
import re
import sys
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import yaml
from kubernetes.aio.config import ConfigException
from pydantic import ValidationError

from paceline import kube
from paceline.api.base import JOB_UID_LABEL, Manifest, Resource
from paceline.api.fleet import BRAKES_CONFIG_MAP, FleetBrakes
from paceline.api.inquiry import OVERVIEW_ROUTE, Overview
from paceline.api.job import TrainingJob
from paceline.api.remediation import Remediation
from paceline.kube import ApiError, Kind, Kube

R = TypeVar("R", bound=Resource)

OWN_LABEL = "app.kubernetes.io/name=paceline"
_USUAL_NAMESPACE, _USUAL_NAME = "paceline-system", "paceline-operator"
_JOBS_NAMED = 5


class ClientError(Exception):
    """Something that the user can put right. The message says what."""


@dataclass(frozen=True)
class Operator:
    namespace: str
    name: str
    """Of its Service, its Deployment and its ServiceAccount."""

    def route(self, route: str) -> str:
        return f"{kube.SERVICES.path(self.namespace, f'https:{self.name}:reports')}/proxy{route}"


class Access:
    def __init__(self, api: Kube, namespace: str, operator_namespace: str | None = None) -> None:
        self.api = api
        self.namespace = namespace
        """Empty for all."""
        self._operator_namespace = operator_namespace
        self._operator: Operator | None = None

    async def listed(self, kind: Kind, namespace: str = "", labels: str = "") -> list[Manifest]:
        try:
            return list((await self.api.list_all(kind, labels, namespace))["items"])
        except ApiError as error:
            if error.status == 404:
                raise ClientError(
                    "Paceline's CRDs are not in this cluster. Check --context, or install the chart"
                ) from None
            raise

    async def jobs(self) -> list[TrainingJob]:
        bodies = await self.listed(kube.TRAINING_JOBS, self.namespace)
        return _readable(TrainingJob, bodies)

    async def job(self, name: str) -> TrainingJob:
        """`trainingjob/NAME` names it too, as kubectl prints it."""
        name = name.rpartition("/")[2]
        here = self.namespace and name
        if here and (body := await self.api.get(kube.TRAINING_JOBS, self.namespace, name)):
            if not (readable := _readable(TrainingJob, [body])):
                raise ClientError(f"{name} can be read only with kubectl, or with a later Paceline")
            return readable[0]
        jobs = await self.jobs()
        match [job for job in jobs if job.metadata.name == name]:
            case [job]:
                return job
            case []:
                where = f"the namespace {self.namespace}" if self.namespace else "any namespace"
                names = ", ".join(job.metadata.name for job in jobs[:_JOBS_NAMED])
                hint = f"It has {names}{', ...' * (len(jobs) > _JOBS_NAMED)}" if jobs else ""
                hint = hint if self.namespace else "`paceline status -A` lists them"
                raise ClientError(f"there is no TrainingJob {name} in {where}. {hint or 'Try -A'}")
            case several:
                namespaces = ", ".join(job.metadata.namespace for job in several)
                raise ClientError(f"each of {namespaces} has a job {name}. Choose one with -n")

    async def remediations(self, job: TrainingJob | None = None) -> list[Remediation]:
        """Of one job or of all, the oldest first."""
        label = f"{JOB_UID_LABEL}={job.metadata.uid}" if job else JOB_UID_LABEL
        namespace = job.metadata.namespace if job else self.namespace
        bodies = await self.listed(kube.REMEDIATIONS, namespace, label)
        return sorted(_readable(Remediation, bodies), key=lambda r: r.number)

    async def operator(self) -> Operator:
        """A user who may not look for it gets the place that the install guide gives it."""
        if self._operator is None:
            chosen, found = self._operator_namespace, []
            with contextlib.suppress(ApiError):
                services = await self.listed(kube.SERVICES, chosen or "", OWN_LABEL)
                found = [
                    s["metadata"] for s in services if s["metadata"]["name"].endswith("-operator")
                ]
            if len(found) > 1:
                places = ", ".join(metadata["namespace"] for metadata in found)
                raise ClientError(
                    f"each of {places} has an operator. Choose one with --paceline-namespace"
                )
            usual = {"namespace": chosen or _USUAL_NAMESPACE, "name": _USUAL_NAME}
            metadata = next(iter(found), usual)
            self._operator = Operator(metadata["namespace"], metadata["name"])
        return self._operator

    async def overview(self) -> Overview:
        route = (await self.operator()).route(OVERVIEW_ROUTE)
        return Overview.model_validate_json(await self.api.download(route, {}))

    async def brakes_config_map(self) -> Manifest:
        namespace = (await self.operator()).namespace
        if body := await self.api.get(kube.CONFIG_MAPS, namespace, BRAKES_CONFIG_MAP):
            return body
        raise ClientError(
            f"there is no ConfigMap {BRAKES_CONFIG_MAP} in {namespace}. If Paceline is installed "
            "elsewhere, give --paceline-namespace. Otherwise `helm upgrade` restores it"
        )

    async def brakes(self) -> FleetBrakes:
        return FleetBrakes.from_data((await self.brakes_config_map()).get("data") or {})


@contextlib.asynccontextmanager
async def connected(
    context: str | None, kubeconfig: str | None, namespace: str | None, operator_in: str | None
) -> AsyncIterator[Access]:
    """With no namespace, it takes the context's. An empty one stands for all."""
    logging.getLogger().addHandler(logging.NullHandler())  # the client logs what it then raises
    try:
        api = await Kube.connect(context, kubeconfig)
    except (ConfigException, yaml.YAMLError, OSError, ValueError, LookupError, TypeError) as error:
        files = kubeconfig or os.environ.get("KUBECONFIG") or "~/.kube/config"
        raise ClientError(_unusable(files, error)) from None
    try:
        yield Access(api, api.namespace if namespace is None else namespace, operator_in)
    finally:
        await api.close()


def _readable(model: type[R], bodies: list[Manifest]) -> list[R]:
    """One that a later release wrote must not hide the others."""
    readable = []
    for body in bodies:
        try:
            readable.append(model.model_validate(body))
        except ValidationError as error:
            name, field = body["metadata"]["name"], ".".join(map(str, error.errors()[0]["loc"]))
            print(f"Skipping {model.__name__} {name}: cannot read its {field}.", file=sys.stderr)
    return readable


def _unusable(files: str, error: Exception) -> str:
    if not any(Path(file).expanduser().exists() for file in files.split(os.pathsep)):
        return f"there is no kubeconfig at {files}. Set KUBECONFIG, or give --kubeconfig"
    if unknown := re.search(r"with name (.*) in .*/contexts list", str(error)):
        return f"{files} has no context {unknown[1]}. `kubectl config get-contexts` lists them"
    if isinstance(error, ConfigException | OSError):
        why = str(error).removeprefix("Invalid kube-config file. ").rstrip(".")
        return f"cannot use {files}: {why}"
    return f"{files} is no kubeconfig"
