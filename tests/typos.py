"""The examples' manifests, each with one slip of the keyboard."""

import copy
import re

from paceline_lab.paths import EXAMPLE

EXAMPLE_FILES = [
    file
    for file in sorted(EXAMPLE.parent.glob("*/*.yaml"))
    if re.search(r"^apiVersion: paceline\.dev/", file.read_text(), re.MULTILINE)
]
_KEYS_ARE_THE_USERS = "labels", "matchLabels"


def key_typos(manifest):
    for *parents, key in _places(manifest):
        is_a_resource = parents[-2:] == ["resources", "limits"]
        if isinstance(key, str) and not is_a_resource and not set(parents) & {*_KEYS_ARE_THE_USERS}:
            spoilt, parent = _copy(manifest, parents)
            parent[typo := key + key[-1]] = parent.pop(key)
            yield typo, spoilt


def name_typos(manifest, fields):
    """In the values of those fields, under `spec`."""
    for *parents, key in _places(manifest):
        if parents[:1] == ["spec"] and (parents[1:2] or [""])[0] + "." + str(key) in fields:
            spoilt, parent = _copy(manifest, parents)
            parent[key] = typo = parent[key][0] + parent[key]
            yield typo, spoilt


def _places(value, at=()):
    if isinstance(value, dict | list):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield (*at, key)
            yield from _places(part, (*at, key))


def _copy(manifest, parents):
    whole = part = copy.deepcopy(manifest)
    for key in parents:
        part = part[key]
    return whole, part
