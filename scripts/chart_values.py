"""The chart's values: the one source of values.yaml, its schema and its reference page."""

import json
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import yaml

Schema = dict[str, Any]


@dataclass(frozen=True)
class Value:
    default: Any
    meaning: str
    schema: Schema


Values = dict[str, "Value | Values"]


def text(default: str, meaning: str, **limits: object) -> Value:
    return Value(default, meaning, {"type": "string", **limits})


def flag(default: bool, meaning: str) -> Value:
    return Value(default, meaning, {"type": "boolean"})


def number(
    default: int, meaning: str, least: float = 1, kind: str = "integer", **more: int
) -> Value:
    return Value(default, meaning, {"type": kind, "minimum": least, **more})


def mapping(default: Schema, meaning: str, of: str | None = None) -> Value:
    values = {"additionalProperties": {"type": of}} if of else {}
    return Value(default, meaning, {"type": "object", **values})


def listing(default: list[Any], meaning: str, of: str = "object", **limits: object) -> Value:
    return Value(default, meaning, {"type": "array", "items": {"type": of, **limits}})


def pod(cpu: str, memory: str, sizing: str = "", **own: Value) -> Values:
    return {
        "resources": mapping({"requests": {"cpu": cpu, "memory": memory}}, f"Of each pod.{sizing}"),
        "nodeSelector": mapping({}, "The labels of the nodes that it may run on.", "string"),
        "tolerations": listing([], "The taints that it puts up with."),
        "priorityClassName": text("", "Its PriorityClass."),
        **own,
    }


VALUES: Values = {
    "image": {
        "repository": text("paceline", "Built from the Dockerfile. It serves every part."),
        "tag": text("", "By default, the chart's appVersion."),
        "digest": text("", "As sha256:..., to pin it.", pattern="^(sha256:[0-9a-f]{64})?$"),
        "pullPolicy": text("IfNotPresent", "For it.", enum=["Always", "IfNotPresent", "Never"]),
    },
    "imagePullSecrets": listing([], "As [{name: registry}].", required=["name"]),
    "runtimeClassName": text("", "For all of Paceline's own pods."),
    "namespaces": listing(
        [],
        "Those whose jobs it runs, and has rights in. They must exist. With none, all.",
        "string",
        pattern="^[a-z0-9]([-a-z0-9]*[a-z0-9])?$",
    ),
    "primary": flag(
        True,
        "It installs the CRDs and policies, and keeps the Fabrics. Of several releases that share "
        "a cluster's namespaces between them, only one may.",
    ),
    "instrument": flag(
        False,
        "Instruments every job that does not set spec.instrument. The jobs' pods must then be able "
        "to pull the image above.",
    ),
    "operator": pod(
        "100m",
        "256Mi",
        " For 16,000 ranks, give it a core and 1.5Gi.",
        replicas=number(1, "With 2, one is a standby, which takes over within 20 seconds."),
    ),
    "agent": pod(
        "50m",
        "128Mi",
        tolerations=listing(
            [{"operator": "Exists"}],
            "All, since GPU nodes are often tainted, and a job is Unknown if one has no agent.",
        ),
        kubeletDir=text("/var/lib/kubelet", "The kubelet's --root-dir.", pattern="^/"),
        metricsPort=number(9417, "On the node's own address.", maximum=65535),
    ),
    "tls": {
        "existingSecret": text(
            "",
            "A Secret with tls.crt, tls.key and ca.crt, as cert-manager makes, valid for "
            "RELEASE-operator.NAMESPACE.svc. When empty, a hook makes one that lasts ten years.",
        )
    },
    "networkPolicy": {
        "enabled": flag(False, "Limits who may connect to the operator and the aggregators."),
        "reportsFrom": listing(
            [],
            "Peers that may reach the reports' port; with none, any. Agents and the API server "
            "come from their nodes' addresses, so give ipBlocks.",
        ),
        "metricsFrom": listing([], "Likewise for the metrics: your Prometheus."),
        "sumsFrom": listing([], "Likewise for the aggregators: the training pods."),
    },
    "drivers": {
        "linux": {"enabled": flag(False, "Host routes. Agents then run as root, with NET_ADMIN.")},
        "frr": {
            "enabled": flag(False, "FRR switches, over SSH."),
            "allow": listing([], "Those that a Fabric may name, as HOST or HOST:PORT.", "string"),
            "secret": text("paceline-frr", "With username, ssh-privatekey and known_hosts."),
        },
        "webhook": {
            "enabled": flag(False, "Your own fabric controller, over HTTPS."),
            "secret": text(
                "paceline-webhook", "With token, and ca.crt unless a public CA signed the server."
            ),
        },
    },
    "aggregator": {
        "replicas": number(0, "Pods named RELEASE-aggregator-N, each on a node of its own.", 0),
        "jobs": number(16, "The most that a pod serves at one time."),
        "window": number(4, "A node's messages in flight, of 128 KiB. Cover a round trip."),
        "existingSecret": text(
            "",
            "A Secret with key, which signs the jobs' tickets. When empty, a hook makes one. An "
            "aggregator outside the cluster needs a copy.",
        ),
        **pod("500m", "192Mi"),
    },
    "monitoring": {
        "podMonitor": flag(False, "A PodMonitor. It needs the Prometheus Operator."),
        "alerts": flag(False, "A PrometheusRule, likewise."),
        "dashboard": flag(False, "A ConfigMap that Grafana's sidecar picks up."),
        "labels": mapping({}, "For all three, as your selectors require.", "string"),
    },
    "prometheus": {
        "url": text(
            "",
            "For the policies' guards and evidence. Without it, every guard holds.",
            pattern="^(https?://.+)?$",
        ),
        "secret": text("paceline-prometheus", "With token, ca.crt or both. It may be missing."),
        "timeoutSeconds": number(5, "For each query.", 0.1, "number"),
    },
    "breaker": {
        "windowMinutes": number(
            30, "No remedy starts until a limit has not been met for this long."
        ),
        "degradedJobs": number(5, "It opens when this many jobs degrade within the window,"),
        "degradedPercent": number(50, "if they are this share of those running,", 0, maximum=100),
        "reverts": number(5, "or when this many remedies are reverted for want of gain."),
    },
    "recordings": {
        "jobMiB": number(128, "What `paceline record` can save of one job. The oldest goes first."),
        "totalMiB": number(512, "Of all jobs."),
        "volume": {
            "enabled": flag(False, "Without one, recordings are lost with the operator's pod."),
            "storageClass": text("", "For the claim that the chart makes."),
            "existingClaim": text("", "In its place."),
        },
    },
    "defaultPolicy": mapping(
        {},
        "Changes to the spec of the policy `default`, as {slowdownThreshold: 15%}. An upgrade puts "
        "all three presets back, so keep other policies under names of their own.",
    ),
}


def values_file() -> str:
    header = "# Generated from scripts/chart_values.py by `make generate`."
    return "\n".join([header, *_lines(VALUES, "")]) + "\n"


def schema_file() -> str:
    schema = _schema(VALUES)
    schema["properties"]["global"] = {"type": "object"}  # Helm adds it to a subchart's values
    return json.dumps(schema, indent=2) + "\n"


def reference_page() -> str:
    heading = (
        "# Chart values\n",
        "`make generate` writes this page. The chart refuses a value that is not on it.\n",
        "| Value | Default | Meaning |\n|---|---|---|",
    )
    return "\n".join([*heading, *_rows(VALUES, "")]) + "\n"


def _lines(values: Values, indent: str) -> Iterator[str]:
    for name, value in values.items():
        if not indent:
            yield ""
        if isinstance(value, dict):
            yield f"{indent}{name}:"
            yield from _lines(value, indent + "  ")
        else:
            comment = f"{indent}# "
            yield textwrap.fill(
                value.meaning, 100, initial_indent=comment, subsequent_indent=comment
            )
            yield f"{indent}{name}: {_inline(value.default)}"


def _schema(values: Values) -> Schema:
    properties = {
        name: _schema(value) if isinstance(value, dict) else value.schema
        for name, value in values.items()
    }
    return {"type": "object", "additionalProperties": False, "properties": properties}


def _rows(values: Values, prefix: str) -> Iterator[str]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _rows(value, f"{prefix}{name}.")
        else:
            yield f"| `{prefix}{name}` | `{_inline(value.default)}` | {value.meaning} |"


def _inline(default: object) -> str:
    return yaml.safe_dump([default], default_flow_style=True, width=1000).strip()[1:-1]
