import contextlib

import pytest
from browser import CHROMIUM, chromium


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM:
        pytest.skip("there is no chromium on the path")
    with chromium() as launched:
        yield launched


@pytest.fixture
def opened(browser):
    """Opens a file. Any error, dialogue or request for something else fails the test."""
    faults = []
    with contextlib.ExitStack() as contexts:

        def open_file(path, width=1200, **options):
            viewport = {"width": width, "height": 900}
            page = contexts.enter_context(
                browser.new_context(viewport=viewport, **options)
            ).new_page()
            page.set_default_timeout(30_000)
            page.on("console", lambda x: x.type in ("error", "warning") and faults.append(x.text))
            page.on("pageerror", lambda error: faults.append(error.stack))
            page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
            page.on("request", lambda x: x.url == path.as_uri() or faults.append(x.url))
            page.goto(path.as_uri())
            return page

        yield open_file
    assert faults == []
