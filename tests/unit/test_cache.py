from builders import training_job
from paceline.api.base import JOB_UID_LABEL
from paceline.controller.cache import Cache


def body(uid, version, namespace="team"):
    metadata = {"uid": uid, "resourceVersion": str(version), "namespace": namespace}
    return {"metadata": metadata | {"labels": {JOB_UID_LABEL: "job-uid"}}}


def cache_of(*bodies):
    cache = Cache()
    for each in bodies:
        cache.put(each)
    return cache


def test_a_late_event_does_not_undo_a_write():
    assert cache_of(body("a", 10), body("a", 9)).all() == [body("a", 10)]


def test_a_listing_drops_what_was_deleted_unseen_and_keeps_what_came_after_it():
    cache = cache_of(body("deleted", 1), body("newer", 9))

    cache.replace({"metadata": {"resourceVersion": "5"}, "items": [body("listed", 4)]})

    assert cache.of_job(training_job().metadata) == [body("listed", 4), body("newer", 9)]


def test_a_label_copied_into_another_namespace_claims_nothing():
    assert cache_of(body("a", 1, namespace="other")).of_job(training_job().metadata) == []


def test_a_listing_that_was_under_way_does_not_bring_a_deleted_object_back():
    cache = cache_of(body("a", 5))
    cache.follow(body("a", 11), deleted=True)

    cache.replace({"metadata": {"resourceVersion": "10"}, "items": [body("a", 5)]})

    assert cache.all() == []


def test_an_object_that_gets_its_label_back_returns():
    cache = cache_of(body("a", 5))
    cache.follow(body("a", 11), deleted=True)

    assert cache.put(body("a", 12)) == cache.get("a") == body("a", 12)
