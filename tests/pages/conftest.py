import shutil

import pytest
from playwright.sync_api import sync_playwright


@pytest.fixture
def page():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("it needs chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium).new_page()
