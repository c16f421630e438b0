"""Checks a pod template's fields and types against the Kubernetes client's own models."""

from collections.abc import Iterator
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from kubernetes.aio import client
from kubernetes.utils import parse_quantity
from pydantic import BaseModel

from paceline.api.spelling import nearest

_WORDS = {str: "text", int: "a whole number", bool: "true or false", float: "a number"}
# The models give these as text, though the API server takes numbers too.
_QUANTITIES = "limits", "requests", "overhead", "sizeLimit", "divisor"


def template_mistakes(template: object, at: str = "spec.template") -> Iterator[str]:
    return _mistakes(template, client.V1PodTemplateSpec, at)


def _mistakes(value: Any, kind: Any, at: str, is_quantity: bool = False) -> Iterator[str]:
    options = _options(kind)
    (origin, *_), inner = [get_origin(each) or each for each in options], get_args(options[0])
    if value is None:
        return
    if isinstance(origin, type) and issubclass(origin, BaseModel):
        yield from _of_object(value, origin, at)
    elif origin is list:
        if not isinstance(value, list):
            yield f"{at}: must be a list"
            return
        for index, item in enumerate(value):
            yield from _mistakes(item, inner[0], f"{at}[{index}]")
    elif origin is dict:
        if not isinstance(value, dict):
            yield f"{at}: must be a mapping"
            return
        for key, item in value.items():
            yield from _mistakes(item, inner[1], f"{at}.{key}", is_quantity)
    elif is_quantity:
        try:
            parse_quantity(str(value))
        except ValueError:
            yield f"{at}: must be a quantity, as 8, 500m or 16Gi, not {value!r:.40}"
    elif origin in _WORDS and type(value) not in options:
        quote = ". Put it in quotes" * (str in options and not isinstance(value, dict | list))
        wanted = " or ".join(_WORDS[each] for each in options)
        yield f"{at}: must be {wanted}, not {value!r:.40}{quote}"


def _of_object(value: Any, model: type[BaseModel], at: str) -> Iterator[str]:
    if not isinstance(value, dict):
        yield f"{at}: must be a mapping"
        return
    fields = _fields(model)
    for name, item in value.items():
        if name in fields:
            yield from _mistakes(item, fields[name].annotation, f"{at}.{name}", name in _QUANTITIES)
        else:
            yield f"{at}.{name}: no such field.{nearest(str(name), fields)}"
    required = [name for name, field in fields.items() if field.is_required()]
    for name in required + ["image"] * (model is client.V1Container):
        if value.get(name) is None and not nearest(name, map(str, value.keys() - fields.keys())):
            yield f"{at}.{name}: missing. Add it"
    if model is client.V1PodSpec:
        yield from _unknown_volumes(value, at)


def _unknown_volumes(pod: dict[str, Any], at: str) -> Iterator[str]:
    def named(parent: Any, field: str) -> list[tuple[int, Any]]:
        items = parent.get(field) if isinstance(parent.get(field), list) else ()
        return [(n, each) for n, each in enumerate(items) if isinstance(each, dict)]

    volumes = [str(volume.get("name")) for _, volume in named(pod, "volumes")]
    for group in "initContainers", "containers":
        for number, container in named(pod, group):
            for index, mount in named(container, "volumeMounts"):
                name = str(mount.get("name") or "")
                if name and name not in volumes and not name.startswith("paceline-"):
                    place = f"{at}.{group}[{number}].volumeMounts[{index}].name"
                    yield f"{place}: there is no volume {name}.{nearest(name, volumes)}"


@cache
def _fields(model: type[BaseModel]) -> dict[str, Any]:
    model.model_rebuild()
    return {field.serialization_alias or name: field for name, field in model.model_fields.items()}


def _options(kind: Any) -> list[Any]:
    if get_origin(kind) is Annotated:
        return _options(get_args(kind)[0])
    if get_origin(kind) in (Union, UnionType):
        return [one for each in get_args(kind) if each is not NoneType for one in _options(each)]
    return [kind]
