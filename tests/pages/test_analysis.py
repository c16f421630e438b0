"""The page that `paceline analyze --html` writes."""

import pytest

from analyzing import HOSTILE, analyze, hostile_logs


def test_the_html_report_stands_alone_and_marks_the_culprit(page, tmp_path):
    file, requests, errors = tmp_path / "report.html", [], []
    analyze(hostile_logs(tmp_path), "--html", file)
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", errors.append)
    page.goto(file.as_uri())

    assert (requests, errors, page.locator("script").count()) == ([file.as_uri()], [], 0)
    assert page.locator("#findings strong").text_content() == f"Compute: {HOSTILE}"
    assert page.locator(".distribution").count() == 10
    band, culprit = (page.locator(part).bounding_box() for part in (".band", ".culprit"))
    name = page.locator(".heat-map text", has_text="<script>").bounding_box()
    assert culprit["x"] == pytest.approx(band["x"], abs=2)
    assert culprit["y"] < name["y"] + name["height"] / 2 < culprit["y"] + culprit["height"]
    assert page.evaluate("document.body.scrollWidth <= innerWidth")
