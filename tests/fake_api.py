"""An API server in memory, under the real client's methods. e2e/ runs the real server."""

import copy
import itertools
import json
from collections import Counter

from builders import NOW
from paceline.kube import ApiError, Kube


def merged(old, patch):
    if not isinstance(patch, dict):
        return patch
    new = dict(old or {}) | {key: merged((old or {}).get(key), v) for key, v in patch.items()}
    return {key: value for key, value in new.items() if value is not None}


class FakeApi(Kube):
    def __init__(self, objects=None):
        super().__init__(client=None)
        self.objects = {} if objects is None else objects
        self.calls, self.down = Counter(), False

    def of(self, kind):
        return [body for body in self.objects.values() if body["kind"] == kind.name]

    def put(self, kind, body):
        return self._store(kind.path_of(body), {**body, "kind": kind.name})

    async def _send(self, method, path, headers, body, query, timeout_s):
        self.calls[method, path] += 1
        if self.down:
            raise ApiError(None, "no answer from the API server")
        answer = json.dumps(
            self._answer(method, path.removesuffix("/status"), copy.deepcopy(body), query)
        )

        class Response:
            async def read(self):
                return answer.encode()

        return Response()

    def _answer(self, method, path, body, query):
        if method == "GET" and query:
            plural = path.rpartition("/")[2]
            items = [each for at, each in self.objects.items() if at.split("/")[-2] == plural]
            return {"metadata": {"resourceVersion": str(next(_versions))}, "items": items}
        if method == "POST":
            if (path := f"{path}/{body['metadata']['name']}") in self.objects:
                raise ApiError(409, "already exists")
            return self._store(path, body)
        if not (old := self.objects.get(path)):
            raise ApiError(404, "not found")
        if method in ("GET", "DELETE"):
            return old if method == "GET" else self.objects.pop(path)
        if body.get("metadata", {}).get("resourceVersion") not in (
            None,
            old["metadata"]["resourceVersion"],
        ):
            raise ApiError(409, "it has been modified")
        return self._store(path, merged(old, body) if method == "PATCH" else body)

    def _store(self, path, body):
        version = str(next(_versions))
        defaults = {"uid": f"uid-{version}", "creationTimestamp": NOW.isoformat()}
        metadata = (
            defaults
            | {k: v for k, v in body["metadata"].items() if v}
            | {"resourceVersion": version}
        )
        self.objects[path] = body | {"metadata": metadata}
        return copy.deepcopy(self.objects[path])


_versions = itertools.count(1)
