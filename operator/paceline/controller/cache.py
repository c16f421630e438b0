"""The operator's copy of the objects of one kind.

kopf's indexes take minutes to start with thousands of pods, and its events neither say when a
listing is whole nor report a deletion that happened while the watch was down. So this is filled by
a listing of its own, kept up by events and by the answers to writes, and listed again now and then.
"""

from collections import defaultdict

from paceline.api.base import JOB_UID_LABEL, Manifest, Metadata


class Cache:
    def __init__(self) -> None:
        self._by_uid: dict[str, Manifest] = {}
        self._by_job: defaultdict[str, set[str]] = defaultdict(set)
        self._deleted: dict[str, Manifest] = {}
        """The last known metadata of each, until a listing no longer has it."""

    def get(self, uid: str) -> Manifest | None:
        return self._by_uid.get(uid)

    def all(self) -> list[Manifest]:
        return list(self._by_uid.values())

    def of_job(self, job: Metadata) -> list[Manifest]:
        """Anyone can copy a label, so an object in another namespace does not count."""
        labelled = (self._by_uid[uid] for uid in sorted(self._by_job.get(job.uid, ())))
        return [body for body in labelled if body["metadata"]["namespace"] == job.namespace]

    def put(self, body: Manifest) -> Manifest:
        """Keep the object, unless a later version is here already."""
        uid = body["metadata"]["uid"]
        known, deleted = self._by_uid.get(uid), self._deleted.get(uid)
        if deleted and _version(body) <= _version(deleted):
            return body  # from a listing or a write that was under way
        if known is None or _version(known) <= _version(body):
            self._remove(uid)
            body["metadata"].pop("managedFields", None)  # half of a pod's size
            self._by_uid[uid] = body
            self._by_job[job_uid_of(body)].add(uid)
        return self._by_uid[uid]

    def follow(self, body: Manifest, deleted: bool) -> None:
        """Take a watch's event."""
        if deleted:
            self.drop(body)
        else:
            self.put(body)

    def drop(self, body: Manifest) -> None:
        metadata = body["metadata"]
        self._remove(metadata["uid"])
        kept = "namespace", "resourceVersion"
        self._deleted[metadata["uid"]] = {"metadata": {key: metadata.get(key) for key in kept}}

    def replace(self, listing: Manifest, namespace: str = "") -> None:
        """Take a full listing, of one namespace or of all. What is newer than it stays."""
        listed = {body["metadata"]["uid"] for body in listing["items"]}
        for uid, body in [*self._by_uid.items(), *self._deleted.items()]:
            covered = not namespace or body["metadata"]["namespace"] == namespace
            if covered and uid not in listed and _version(body) <= _version(listing):
                self._remove(uid)
                self._deleted.pop(uid, None)
        for body in listing["items"]:
            self.put(body)

    def _remove(self, uid: str) -> None:
        if body := self._by_uid.pop(uid, None):
            siblings = self._by_job[job_uid_of(body)]
            siblings.remove(uid)
            if not siblings:
                del self._by_job[job_uid_of(body)]


def job_uid_of(body: Manifest) -> str:
    return str(body["metadata"].get("labels", {}).get(JOB_UID_LABEL, ""))


def _version(body: Manifest) -> int:
    return int(body["metadata"]["resourceVersion"])
