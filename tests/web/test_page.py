"""The page in Chromium, with real workers."""

import json
import random
import re

from playwright.sync_api import expect

from stream_nb.web.server import serve_dashboard
from tests.support import wait_until
from tests.support.dashboard import run_dashboard
from tests.web.pages import submit_features

MARKUP = "<img src=x onerror=alert(1)>"
MARKUP_FEATURES = {"sky": "grey", MARKUP: MARKUP}
PHONE_VIEWPORT = {"width": 390, "height": 740}
WALL_VIEWPORT = {"width": 1920, "height": 1080}
#: Returns the names whose text is clipped, or lies outside its card. Tables scroll instead.
FIND_CUT_NAMES = """() => [...document.querySelectorAll(".name")].filter((name) => {
  if (name.closest(".scroll")) return false;
  const range = document.createRange();
  range.selectNodeContents(name);
  const right = range.getBoundingClientRect().right;
  const boxes = [name, name.parentElement, name.closest(".card")];
  return boxes.some((box) => right > box.getBoundingClientRect().right + 1);
}).map((name) => name.textContent)"""


def make_examples(pair_count):
    """Return `pair_count` training examples of each of the classes `MARKUP` and `dry`."""
    return pair_count * [
        {"features": MARKUP_FEATURES, "label": MARKUP},
        {"features": {"sky": "clear"}, "label": "dry"},
    ]


def fits_viewport(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_page_updates_live_explains_a_prediction_and_escapes_markup(make_stack, cleanup, open_page):
    stack = make_stack(partitions=2)
    workers = [stack.start_worker(wait=False) for _ in range(2)]
    dashboard = cleanup.enter_context(run_dashboard(stack))
    page = open_page(dashboard.url)
    for worker in workers:
        worker.wait_until_ready()
    expect(page.locator("#notices")).to_contain_text("has had no message")

    stack.produce(make_examples(50), partition=0)
    expect(page.locator("#learned strong")).to_have_text("100")
    expect(page.locator("#rate strong")).to_have_text(re.compile("^[1-9]"))
    stack.produce(make_examples(100), partition=1)
    stack.produce([{"id": MARKUP, "features": MARKUP_FEATURES}, b"{oops"], partition=1)
    expect(page.locator("#learned strong")).to_have_text("300")
    expect(page.locator("#rate p")).to_contain_text("302 messages in all")
    expect(page.locator("#dead-letters p")).to_contain_text("not-json")
    expect(page.locator("#status")).to_have_text("Live")
    expect(page.locator("#accuracy polyline")).to_have_count(3)
    expect(page.locator("#lag p")).to_contain_text("2 workers")
    expect(page.locator("#calibration circle")).not_to_have_count(0)
    expect(page.locator("#latest li").first.locator(".chip").first).to_be_visible()

    submit_features(page, json.dumps({"sky": "grey", "moon": "full"}))
    expect(page.locator("#try .prediction b")).to_have_text(MARKUP)
    expect(page.locator("#try .bars").last).to_have_text(re.compile(r"^skygrey\+\d"))
    expect(page.locator("#try")).to_contain_text("Ignored unseen fields: moon")
    for panel_id in ("distribution", "confusions", "latest", "tokens", "tables"):
        expect(page.locator(f"#{panel_id} .body")).to_contain_text(MARKUP)
    assert page.locator("main img").count() == 0

    page.select_option("#tables select", "sky")
    frequency_table = page.locator("#tables table").first
    expect(frequency_table).to_contain_text("clear")
    assert sorted(frequency_table.locator("td").all_inner_texts()) == 2 * ["0"] + 4 * ["150"]
    submit_features(page, "{oops")
    expect(page.locator("#try .error")).to_contain_text("one JSON object")
    assert stack.read_class_counts() == {MARKUP: 150, "dry": 150}

    generator = random.Random(0)
    noisy_examples = [
        example | {"label": generator.choice([MARKUP, "dry"])} for example in make_examples(500)
    ]
    stack.produce(noisy_examples, partition=1)
    wait_until(lambda: sum(worker.get_metric("drifts_total") for worker in workers), "a drift")
    stack.produce(make_examples(1), partition=1)  # a drift is stored with the next commit
    expect(page.locator("#accuracy line.drift")).not_to_have_count(0)

    dashboard.terminate()
    assert dashboard.wait(10) == 0
    expect(page.locator("#status")).to_have_text("The dashboard is not answering")


def test_page_shows_150_long_class_names_whole_and_recovers_from_a_redis_outage(
    make_stack, start_redis, cleanup, open_page
):
    """The dashboard logs in as the read-only Redis user that the documentation recommends."""
    read_only_user = "user wall on >pw ~stream-nb:* +@read +@connection +@scripting"
    redis = start_redis(["appendonly yes", "appendfsync always", read_only_user])
    stack = make_stack(redis_url=redis.url)
    settings = stack.build_settings(redis=redis.url.replace("//", "//wall:pw@"))
    page = open_page(cleanup.enter_context(serve_dashboard(settings, "127.0.0.1:0")))
    page.set_viewport_size(PHONE_VIEWPORT)
    expect(page.locator("#notices")).to_contain_text("Redis holds no model")

    worker = stack.start_worker()
    class_names = [f"{'a_rather_long_name_' * 4}{index}" for index in range(150)]
    events = [{"features": {"text": f"w{index} x"}} for index in range(150)]
    examples = [event | {"label": name} for event, name in zip(events, class_names, strict=True)]
    stack.produce(examples * 3 + events)
    worker.wait_until_committed(600)
    expect(page.locator("#learned p")).to_contain_text("in 150 classes")
    expect(page.locator("#confusions .note")).to_contain_text("True → predicted")
    expect(page.locator("#tables")).to_contain_text("30 of 150 classes")
    expect(page.locator("#latest li")).to_have_count(10)
    page.fill("#tokens input", "name_149")
    expect(page.locator("#tokens .classes > div")).to_have_count(1)
    expect(page.locator("#tokens .bars")).to_contain_text("w149")
    for viewport in (WALL_VIEWPORT, PHONE_VIEWPORT):
        page.set_viewport_size(viewport)
        wait_until(lambda: fits_viewport(page), "the charts to be redrawn")
        assert page.locator("main .name").count() > 30
        assert page.evaluate(FIND_CUT_NAMES) == []
    page.locator("#latest li button").first.click()
    page.click("#record button")
    expect(page.locator("#try .prediction b")).to_have_text(class_names[149])

    light_background = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.select_option("#theme", "dark")
    page.reload()
    expect(page.locator("body")).not_to_have_css("background-color", light_background)
    expect(page.locator("#learned strong")).to_have_text("450")

    redis.kill()
    expect(page.locator("#notices h2")).to_have_text("Redis is down")
    expect(page.locator("#notices p")).to_contain_text("The values below are from")
    assert fits_viewport(page)
    redis.start()
    expect(page.locator("#notices section")).to_have_count(0)
    submit_features(page, '{"text": "w7"}')
    expect(page.locator("#try .prediction b")).to_have_text(class_names[7])
