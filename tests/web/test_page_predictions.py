"""The page of a healthy model in Chromium. The tests share one worker and one dashboard."""

import json
import re
import time
from datetime import UTC, datetime

import pytest
from playwright.sync_api import expect

from stream_nb.operations.why import explain_id
from stream_nb.web.server import serve_dashboard
from tests.support import wait_until
from tests.web.pages import PROXY_CREDENTIALS, LoginProxy, submit_features

#: Predicted as "unacc" because of `safety`. Only this example has its `note`.
MISTAKE_FEATURES = {"safety": "low", "note": "quince zebedee marmalade"}
#: Focuses the last match of a selector, and returns its key once a refresh has replaced it.
FOCUS_AND_AWAIT_REFRESH = """async (selector) => {
  const element = [...document.querySelectorAll(selector)].at(-1);
  element.focus();
  const deadline = Date.now() + 60_000;
  while (element.isConnected) {
    if (Date.now() > deadline) throw new Error(`${selector} was not refreshed`);
    await new Promise((resolve) => setTimeout(resolve, 100));
  }
  return element.dataset.key;
}"""
#: Returns each text whose contrast with the backgrounds behind it is below 4.5:1 (WCAG 2).
FIND_LOW_CONTRAST = """() => {
  const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  function paint(color, opacity) {
    canvas.globalAlpha = opacity;
    canvas.fillStyle = color;
    canvas.fillRect(0, 0, 1, 1);
    const [red, green, blue] = [...canvas.getImageData(0, 0, 1, 1).data].map((byte) => byte / 255)
      .map((value) => (value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4));
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue + 0.05;
  }
  const hasText = ({ childNodes }) => [...childNodes].some((node) => node.data?.trim());
  return [...document.querySelectorAll("body *")].filter((element) => {
    if (!hasText(element) || !element.checkVisibility()) return false;
    const styles = [];
    for (let node = element; node; node = node.parentElement) styles.push(getComputedStyle(node));
    const background = styles.toReversed().map((style) => paint(style.backgroundColor, 1)).at(-1);
    const opacity = styles.reduce((product, style) => product * style.opacity, 1);
    const text = paint(element instanceof SVGElement ? styles[0].fill : styles[0].color, opacity);
    return Math.max(text / background, background / text) < 4.5;
  }).map((element) => element.textContent);
}"""


@pytest.fixture(scope="module")
def url(deployment):
    """The dashboard of a model in which, as in `car`, the first class by name is a small one."""
    rows = 30 * [("high", "acc"), ("low", "unacc"), ("low", "unacc"), ("low", "unacc")]
    examples = [
        {"features": {"safety": safety, "note": "plain old car"}, "label": label}
        for safety, label in rows
    ]
    events = [{"features": example["features"]} for example in examples]
    deployment.commit_messages([*examples, *events, {"id": "wrong", "features": MISTAKE_FEATURES}])
    deployment.commit_messages(
        [
            {"id": "wrong", "label": "acc"},
            {"id": "reverse", "features": {"safety": "high"}, "label": "unacc"},
            {"id": "orphan", "label": "acc"},
            {"id": "novel", "features": {"note": "wholly unfamiliar wording throughout"}},
            *examples[:12],
        ]
    )
    with deployment.serve_dashboard("wall.example") as url:
        yield url


@pytest.fixture
def page(url, open_page):
    page = open_page(url)
    expect(page.locator("#latest li")).to_have_count(10)
    return page


def test_wrong_prediction_is_explained_without_its_own_counts_as_in_why(deployment, page):
    page.select_option("#latest select", "mistakes")
    page.get_by_role("button", name="wrong").click()

    expect(page.locator("#record")).to_contain_text("Log odds for unacc against acc")
    expect(page.locator("#record .bars")).to_have_text(re.compile(r"^safetylow\+\d"))
    expect(page.locator("#record .bars")).not_to_contain_text("zebedee")
    report = explain_id(deployment.stack.build_settings(), "wrong")
    assert any("zebedee" in item.token for item in report.today.explanation.evidence)
    assert report.mistake.probabilities["unacc"] > 0.5
    expect(page.locator("#record .cause")).to_contain_text(
        f"unacc {report.mistake.probabilities['unacc']:.1%}"
    )
    output = deployment.stack.run_command("why", "wrong").stdout.partition("without this")[2]
    assert re.search(r"safety\s+low\s+unacc", output)
    assert "zebedee" not in output

    submit_features(page, json.dumps(MISTAKE_FEATURES))  # the replica has the counts again
    expect(page.locator("#try .prediction")).to_contain_text(
        f"{report.today.prediction['confidence']:.1%}"
    )


def test_confusion_lists_its_events_and_any_id_can_be_looked_up(page):
    ids = page.locator("#latest li button")

    page.get_by_label("List unacc, predicted as acc").click()
    expect(ids.first).to_have_text("reverse")
    expect(page.locator("#latest ol")).not_to_contain_text("wrong")
    page.select_option("#latest select", "mistakes")
    expect(ids.nth(1)).to_have_text("wrong")
    assert page.locator("#latest .correct").count() == 0

    page.fill("#latest input", "orphan")
    page.keyboard.press("Enter")
    expect(page.locator("#record")).to_contain_text("Waiting label")
    page.fill("#latest input", "absent")
    page.keyboard.press("Enter")
    expect(page.locator("#record .error")).to_contain_text("'absent' is not in the record store")


def test_latest_predictions_are_the_newest_labeled_or_not_each_with_its_time(deployment, page):
    def commit_in_a_new_second(messages):
        previous_second = int(time.time())
        wait_until(lambda: int(time.time()) > previous_second, "the next second")
        start = int(time.time())
        deployment.commit_messages(messages)
        seconds = range(start, int(time.time()) + 1)
        return {time.strftime("%H:%M:%S", time.localtime(second)) for second in seconds}

    features = {"safety": "low"}
    event_times = commit_in_a_new_second([{"id": f"e{i}", "features": features} for i in range(12)])
    example_times = commit_in_a_new_second([{"id": "x", "features": features, "label": "unacc"}])
    last_times = commit_in_a_new_second([{"id": "last", "features": features}])

    expected_ids = ["last", "x", *(f"e{index}" for index in range(11, 3, -1))]
    expect(page.locator("#latest li button")).to_have_text(expected_ids)
    times = page.locator("#latest time").all_inner_texts()
    assert times[0] in last_times
    assert times[1] in example_times
    assert set(times[2:]) <= event_times


def test_largest_bar_fits_its_card(page):
    expect(page.locator("#distribution .name")).to_have_text(["acc", "unacc"])

    bar_width, bar_right, value_left = page.evaluate("""() => {
      const bar = document.querySelectorAll("#distribution .bar")[1];
      const { width, right } = bar.getBoundingClientRect();
      return [width, right, bar.nextSibling.getBoundingClientRect().left];
    }""")

    assert bar_width > 100
    assert bar_right <= value_left


def test_try_understands_a_whole_message_and_hints_at_empty_input(page):
    submit_features(page, '{"id": "a", "features": {"safety": "high"}, "label": "unacc"}')
    expect(page.locator("#try .prediction b")).to_have_text("acc")
    expect(page.locator("#try")).not_to_contain_text("unseen fields")

    submit_features(page, " ")
    expect(page.locator("#try .body")).to_have_text(re.compile("^Paste an event's features"))


def test_field_survives_a_reload_and_a_refresh_keeps_the_focus(page):
    page.select_option("#tables select", "safety")
    page.reload()
    expect(page.locator("#tables table").first).to_contain_text("high")
    expect(page.locator("#tables select")).to_have_value("safety")

    page.mouse.move(0, 0)  # the list is frozen under the pointer
    for selector in ("#confusions button", "#latest li button", "#tables .scroll"):
        expect(page.locator(selector).last).to_be_visible()
        key = page.evaluate(FOCUS_AND_AWAIT_REFRESH, selector)
        expect(page.locator(f"{selector}:focus")).to_have_attribute("data-key", key)


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_text_has_a_contrast_of_4_5_to_1(url, open_page, theme):
    page = open_page(f"{url}?theme={theme}&id=wrong&mistakes=1&field=note")
    for selector in (
        "#record .bars",
        "#latest .incorrect",
        "#tables .zero",
        "#daily td",
        ".legend",
    ):
        expect(page.locator(selector).first).to_be_attached()

    assert page.evaluate(FIND_LOW_CONTRAST) == []


def test_figures_state_their_period_and_include_novelty_waiting_labels_and_days(page):
    expect(page.locator("#waiting strong")).to_have_text("1")
    expect(page.locator("#waiting p")).to_contain_text("the oldest is")
    expect(page.locator("#novel strong")).to_have_text(re.compile(r"^[12]\.\d%$"))
    expect(page.locator("#daily tbody th").first).to_have_text(f"{datetime.now(UTC):%F}")
    expect(page.locator("#daily td").first).to_have_text(re.compile(r"^9\d\.\d%$"))
    for panel_id in ("tokens", "tables"):
        expect(page.locator(f"#{panel_id} > .note")).to_contain_text(re.compile("[aA]s of"))
    notes = page.locator(".tiles p, :is(#distribution, #confusions, #calibration) > .note")
    expect(notes).to_have_text(10 * [re.compile(r"in the last \d|in all|\bnow\b")])


def test_challenger_is_compared_on_the_labels_that_both_scored(
    deployment, page, cleanup, open_page
):
    stack = deployment.stack
    expect(page.locator("#challenger")).to_be_hidden()
    page.close()
    dashboard = serve_dashboard(stack.build_settings(), "127.0.0.1:0", challenger="blind")
    page = open_page(cleanup.enter_context(dashboard))
    expect(page.locator("#challenger .error")).to_contain_text("no model named 'blind'")

    options = ["--model", "blind", "--field", "safety:ignore"]
    worker = stack.start_worker(*options, "--output", stack.create_topic("shadow"))
    cleanup.callback(worker.kill)

    expect(page.locator("#challenger")).to_contain_text(f"{stack.model} is more accurate (p <")
    expect(page.locator("#challenger tbody th")).to_have_text([stack.model, "blind"])


def test_page_works_behind_a_reverse_proxy_with_a_login(url, open_page, tmp_path):
    with LoginProxy(tmp_path, url) as proxy:
        page = open_page(proxy.get_url(PROXY_CREDENTIALS))
        expect(page.locator("#latest li")).to_have_count(10)
        submit_features(page, '{"safety": "high"}')
        expect(page.locator("#try .prediction b")).to_have_text("acc")
        page.select_option("#latest select", "mistakes")
        page.get_by_role("button", name="wrong").click()
        expect(page.locator("#record .cause")).to_be_visible()
        anonymous_url = f"http://127.0.0.1:{proxy.port}/tools/nb/api/latest"
        assert page.request.get(anonymous_url).status == 401

        proxy.expire_sessions()
        expect(page.locator("#notices h2")).to_have_text("The login has expired")
    expect(page.locator("#notices h2")).to_have_text("The dashboard is not answering")
