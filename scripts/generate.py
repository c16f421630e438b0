"""Writes the files that are made from the code. With --check, only compares."""

import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from prometheus_client import Counter, Gauge

import chart_values
from paceline.api import RESOURCES
from paceline.api.base import API_VERSION, Manifest
from paceline.api.crd import crd_yaml, schema
from paceline.controller import metrics as operator_metrics
from paceline.server import reports
from paceline_agent import metrics as agent_metrics
from paceline_agent.aggregator import metrics as aggregator_metrics

ROOT = Path(__file__).parents[1]
CHART = ROOT / "charts/paceline"
UNDESCRIBED = {"apiVersion", "kind", "metadata"}
SHOWN_WHOLE = re.compile(
    r"spec\.(template|attach\.selector|proposal)|status\.\w+"
    r"|spec\.remedies\.(?!replanPipeline|evacuate)\w+|spec\.evidence"
)


def generated_files() -> Iterator[tuple[Path, str]]:
    for resource in RESOURCES:
        name, crd = f"crds/{resource.plural}.yaml", crd_yaml(resource)
        yield ROOT / name, crd
        # Helm upgrades only the CRDs that are templates, and reads nothing outside the chart.
        yield CHART / "templates" / name, "{{- if .Values.primary }}\n" + crd + "{{- end }}\n"
    yield CHART / "values.yaml", chart_values.values_file()
    yield CHART / "values.schema.json", chart_values.schema_file()
    yield ROOT / "docs/values.md", chart_values.reference_page()
    yield ROOT / "docs/resources.md", "\n".join(reference_page()) + "\n"
    yield ROOT / "docs/metrics.md", "\n".join(metrics_page()) + "\n"


def metrics_page() -> Iterator[str]:
    yield "# Metrics\n"
    yield "`make generate` writes this page from the code."
    yield "See also [monitoring](install.md#monitoring)."
    parts = {
        "Operator": [operator_metrics, reports],
        "Agent": [agent_metrics],
        "Aggregator": [aggregator_metrics],
    }
    for part, modules in parts.items():
        yield f"\n## {part}\n"
        yield "| Name | Type | Labels | Meaning |\n|---|---|---|---|"
        for metric in (value for module in modules for value in vars(module).values()):
            if isinstance(metric, Counter | Gauge):
                (family,) = metric.describe()
                name = family.name + "_total" * isinstance(metric, Counter)
                labels = ", ".join(f"`{label}`" for label in metric._labelnames)
                yield f"| `{name}` | {family.type} | {labels} | {family.documentation} |"


def reference_page() -> Iterator[str]:
    yield "# Resources\n"
    yield f"API version `{API_VERSION}`. `make generate` writes this page from the models."
    yield "`kubectl explain` has the rest, as `trainingjob.status.findings` or `fabric.status`."
    for resource in RESOURCES:
        root = schema(resource)
        scope = "Namespaced" if resource.namespaced else "Cluster-wide"
        yield f"\n## {resource.__name__}\n"
        yield f"{root['description']} {scope}; short name `{resource.short_name}`.\n"
        yield "| Field | Type | Default | Meaning |\n|---|---|---|---|"
        if not resource.namespaced:  # Their status is read through `paceline fabric` and `nodes`.
            root["properties"].pop("status", None)
        yield from rows(root, "")


def rows(node: Manifest, prefix: str) -> Iterator[str]:
    node = node.get("items", node)
    for name, field in node.get("properties", {}).items():
        path = prefix + name
        if path in UNDESCRIBED:
            continue
        if prefix:
            default = field.get("default", {})
            required = name in node.get("required", ()) and path.startswith("spec")
            shown = "required" if required else "" if default == {} else f"`{json.dumps(default)}`"
            yield f"| `{path}` | {type_name(field)} | {shown} | {field['description']} |"
        if not SHOWN_WHOLE.fullmatch(path):
            yield from rows(field, f"{path}[]." if "items" in field else f"{path}.")


def type_name(field: Manifest) -> str:
    field = field.get("anyOf", [field])[0]
    if "enum" in field:
        return ", ".join(f"`{value}`" for value in field["enum"] if isinstance(value, str))
    if "items" in field:
        return f"list of {type_name(field['items'])}" + "s" * ("enum" not in field["items"])
    if "minimum" in field:
        return f"{field['minimum']} to {field['maximum']}"
    if field.get("x-kubernetes-int-or-string"):
        return "percentage" if "%" in json.dumps(field["x-kubernetes-validations"]) else "duration"
    return "time" if field.get("format") == "date-time" else str(field["type"])


def main() -> None:
    for path, text in generated_files():
        if "--check" not in sys.argv:
            path.parent.mkdir(exist_ok=True)
            path.write_text(text)
        elif not path.exists() or path.read_text() != text:
            sys.exit(f"{path.relative_to(ROOT)} is out of date: run `make generate`")


if __name__ == "__main__":
    main()
