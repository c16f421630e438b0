"""What a training container needs to send telemetry and to hear directives."""

from collections.abc import Mapping

from paceline.api.base import Manifest
from paceline.wire import channels

PROFILER_ENV = "NCCL_PROFILER_PLUGIN"

_TELEMETRY_DIR = "/var/run/paceline/telemetry"
_DIRECTIVE_DIR = "/var/run/paceline/directive"
_DIRECTIVE_FILE = "directive.json"
_INSPECTOR_SETTINGS = {
    "NCCL_INSPECTOR_ENABLE": "1",
    "NCCL_INSPECTOR_DUMP_DIR": _TELEMETRY_DIR,
    # With no interval the plugin writes nothing, and only verbose lines can time a Send.
    "NCCL_INSPECTOR_DUMP_THREAD_INTERVAL_MICROSECONDS": "1000000",
    "NCCL_INSPECTOR_DUMP_VERBOSE": "1",
}


def has_own_profiler(container: Manifest, plugin: str) -> bool:
    """NCCL loads only one. Naming Inspector's own path again is no conflict."""
    own = container.get("env") or []
    return any(v.get("name") == PROFILER_ENV and v.get("value") != plugin for v in own)


def variables(container: Manifest, plugin: str | None) -> list[Manifest]:
    values = {
        channels.TELEMETRY_DIR_ENV: _TELEMETRY_DIR,
        channels.DIRECTIVE_FILE_ENV: f"{_DIRECTIVE_DIR}/{_DIRECTIVE_FILE}",
    }
    if plugin and not has_own_profiler(container, plugin):
        values |= {PROFILER_ENV: plugin, **_INSPECTOR_SETTINGS}
    return as_variables(values)


def volumes(plugin: str | None) -> dict[str, Manifest]:
    """By the path at which each is mounted."""
    orders = [
        {"path": _DIRECTIVE_FILE, **annotation(channels.DIRECTIVE_ANNOTATION)},
        {"path": channels.CHECKPOINT_FILE, **annotation(channels.CHECKPOINT_ANNOTATION)},
    ]
    return {
        # A full memory volume refuses writes. A full disk volume would get the pod evicted.
        _TELEMETRY_DIR: {
            "name": channels.TELEMETRY_VOLUME,
            "emptyDir": {"medium": "Memory", "sizeLimit": "512Mi" if plugin else "16Mi"},
        },
        _DIRECTIVE_DIR: {"name": "paceline-directive", "downwardAPI": {"items": orders}},
    }


def wire(
    pod: Manifest, container: Manifest, env: list[Manifest], mounts: Mapping[str, Manifest]
) -> None:
    """Add what is not there yet. The user's variables come last, so they can refer to these."""
    own_env = container.get("env") or []
    taken = {variable.get("name") for variable in own_env}
    container["env"] = [variable for variable in env if variable["name"] not in taken] + own_env

    for path, volume in mounts.items():
        own_mounts, own_volumes = container.get("volumeMounts") or [], pod.get("volumes") or []
        if any(mount.get("mountPath", "").rstrip("/") == path for mount in own_mounts):
            continue
        container["volumeMounts"] = [*own_mounts, {"name": volume["name"], "mountPath": path}]
        if all(own.get("name") != volume["name"] for own in own_volumes):
            pod["volumes"] = [*own_volumes, volume]


def as_variables(values: Mapping[str, object]) -> list[Manifest]:
    return [{"name": name, "value": str(value)} for name, value in values.items()]


def annotation(key: str) -> Manifest:
    return {"fieldRef": {"fieldPath": f"metadata.annotations['{key}']"}}
