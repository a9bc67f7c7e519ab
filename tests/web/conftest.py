from contextlib import ExitStack
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from scripts.servers import RedisServer, find_program
from tests.support import Stack
from tests.web.pages import Deployment


@pytest.fixture(scope="module")
def browser():
    executable_path = find_program("chromium", "apt install chromium")
    expect.set_options(timeout=120_000)  # the first prediction in a checkout compiles kernels
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=executable_path) as browser,
    ):
        yield browser


@pytest.fixture(scope="module")
def deployment(kafka, tmp_path_factory):
    """A model on a dedicated Redis without persistence, which a module's tests share."""
    with ExitStack() as exit_stack:
        redis_server = exit_stack.enter_context(RedisServer(tmp_path_factory.mktemp("redis")))
        stack = Stack(kafka, redis_server.url, tmp_path_factory.mktemp("workers"))
        exit_stack.callback(stack.delete_topics)
        exit_stack.callback(stack.kill_workers)
        yield Deployment(stack, redis_server)


@pytest.fixture
def open_page(browser):
    """Yield a function that opens a URL.

    The test fails if the page throws, opens a dialog, or sends a request to another origin.
    """
    violations = []
    with browser.new_context() as context:

        def open_page(url):
            def check_request(request):
                if urlsplit(request.url).port != urlsplit(url).port or (
                    urlsplit(request.url).hostname != urlsplit(url).hostname
                ):
                    violations.append(request.url)

            page = context.new_page()
            page.on("pageerror", violations.append)
            page.on("dialog", violations.append)
            page.on("request", check_request)
            page.goto(url)
            return page

        yield open_page
    assert not violations
