"""Reads StragglerPolicies from a file."""

from pathlib import Path

from paceline.analysis.manifests import checked_spec, manifests_in, of_kind
from paceline.api.base import Manifest
from paceline.api.policy import StragglerPolicySpec

_KIND = "StragglerPolicy"


def read_policies(path: Path) -> dict[str, StragglerPolicySpec]:
    """By name, in the file's order. Objects of other kinds are passed over."""
    with manifests_in(path) as objects:
        return dict(_policy(each, path.stem) for each in of_kind(objects, _KIND))


def _policy(manifest: Manifest, default_name: str) -> tuple[str, StragglerPolicySpec]:
    metadata = manifest.get("metadata")
    name = str((metadata.get("name") if isinstance(metadata, dict) else None) or default_name)
    return name, checked_spec(manifest, _KIND, StragglerPolicySpec, f"the policy {name}")
