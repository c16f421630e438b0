"""Turns a resource's model into its CustomResourceDefinition."""

from typing import Any

import yaml

from paceline.api.base import GROUP, VERSION, Column, Manifest, Resource

_AGE = Column("Age", ".metadata.creationTimestamp", "date")


def crd_yaml(resource: type[Resource]) -> str:
    header = "# Generated from the models in paceline.api by `make generate`.\n"
    return header + yaml.safe_dump(_definition(resource), sort_keys=False, width=100)


def schema(resource: type[Resource]) -> Manifest:
    """The resource's structural schema, in the API server's dialect of OpenAPI."""
    root = resource.model_json_schema()
    result = _structural(root, root.pop("$defs"))
    fields = result["properties"]
    fields["metadata"] = {"type": "object"}
    fields.update(apiVersion={"type": "string"}, kind={"type": "string"})
    result["required"].remove("metadata")
    if not result["required"]:
        del result["required"]
    if "status" in fields:
        _drop_defaults(fields["status"])  # only the operator speaks for a job's state
    return result


def _definition(resource: type[Resource]) -> Manifest:
    columns = [
        {"name": c.name, "type": c.type, "jsonPath": c.path, "priority": int(c.wide)}
        for c in (*resource.columns, _AGE)
    ]
    version = {
        "name": VERSION,
        "served": True,
        "storage": True,
        "subresources": {"status": {}} if "status" in resource.model_fields else {},
        "additionalPrinterColumns": columns,
        "schema": {"openAPIV3Schema": schema(resource)},
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {
            "name": f"{resource.plural}.{GROUP}",
            # Deleting a CRD deletes its objects, so `helm uninstall` would end every job.
            "annotations": {"helm.sh/resource-policy": "keep"},
        },
        "spec": {
            "group": GROUP,
            "scope": "Namespaced" if resource.namespaced else "Cluster",
            "names": {
                "kind": resource.__name__,
                "plural": resource.plural,
                "singular": resource.__name__.lower(),
                "shortNames": [resource.short_name],
                "categories": ["paceline"],
            },
            "versions": [version],
        },
    }


def _structural(node: Manifest, definitions: dict[str, Any]) -> Manifest:
    """Inline references, and spell "or null" as a field that may be left out."""
    node = dict(node)
    if {"type": "null"} in node.get("anyOf", ()):
        (present,) = (option for option in node.pop("anyOf") if option != {"type": "null"})
        node = present | node
    if "$ref" in node:
        node = definitions[node.pop("$ref").rpartition("/")[2]] | node
    node.pop("title", None)
    if node.get("default") is None:
        node.pop("default", None)
    if "description" in node:
        node["description"] = " ".join(node["description"].split())
    if "items" in node:
        node["items"] = _structural(node["items"], definitions)
    if "properties" in node:
        fields = node["properties"].items()
        node["properties"] = {name: _structural(field, definitions) for name, field in fields}
        if "default" in node:
            node["default"] = {}  # its fields bring their own
    if "required" in node:
        node["required"] = list(node["required"])
    return node


def _drop_defaults(node: Manifest) -> None:
    node.pop("default", None)
    for child in [*node.get("properties", {}).values(), *filter(None, [node.get("items")])]:
        _drop_defaults(child)
