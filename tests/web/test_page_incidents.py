"""The page in Chromium while something is wrong. Each test leaves the shared deployment usable."""

import re
import time

import pytest
import redis
from playwright.sync_api import expect

from scripts.servers import allocate_port, find_program
from stream_nb.store.worker_status import HEARTBEAT_TIMEOUT
from stream_nb.web.server import serve_dashboard
from tests.support import wait_until
from tests.web.pages import make_weather_examples, submit_features


@pytest.fixture(scope="module")
def url(deployment):
    with deployment.serve_dashboard() as url:
        yield url


def expect_live_status(page):
    expect(page.locator("#status")).to_have_text("Live")
    expect(page.locator("#notices section")).to_have_count(0)


def test_only_broken_messages_give_a_warning_with_the_reason(deployment, url, open_page):
    deployment.commit_messages(30 * [b"{oops"])
    page = open_page(url)

    expect(page.locator("#status")).to_have_text("Messages are rejected")
    expect(page.locator("#notices")).to_contain_text("dead letters: not-json (30)")

    deployment.commit_messages(make_weather_examples(60))
    expect_live_status(page)


def test_new_dashboard_has_the_real_idle_time_dead_letters_and_history(
    deployment, cleanup, open_page
):
    deployment.commit_messages([b"[]", *make_weather_examples(60)])
    committed_at = time.time()
    dead_letter_count = len(deployment.stack.read_topic(deployment.stack.dead_letter))
    wait_until(lambda: time.time() - committed_at > 16, "the model to be idle")

    page = open_page(cleanup.enter_context(deployment.serve_dashboard()))

    expect(page.locator("#dead-letters strong")).to_have_text(str(dead_letter_count))
    idle_seconds = int(re.fullmatch(r"No message for (\d+) s", page.inner_text("#status"))[1])
    assert 16 <= idle_seconds <= time.time() - committed_at + 5
    vertices = page.locator("#throughput polyline.blue").last.get_attribute("points").split()
    assert len(vertices) >= 5
    assert len({vertex.partition(",")[2] for vertex in vertices}) > 1  # not flat at zero


def test_stopped_worker_gives_a_banner_with_the_lag_and_a_gap_in_the_line(
    deployment, url, cleanup, open_page
):
    deployment.commit_messages(make_weather_examples(60))
    page = open_page(url)
    lines = page.locator("#accuracy polyline.blue")
    expect_live_status(page)
    expect(lines).not_to_have_count(0)
    line_count = lines.count()

    deployment.ensure_worker().stop()
    stopped_at = time.time()
    deployment.produce_messages(make_weather_examples(20))

    expect(page.locator("#notices h2")).to_have_text("No worker is running")
    expect(page.locator("#notices")).to_contain_text("The lag is 40 offsets.")
    settings = deployment.stack.build_settings(kafka=f"127.0.0.1:{allocate_port()}")
    page_without_kafka = open_page(cleanup.enter_context(serve_dashboard(settings, "127.0.0.1:0")))
    expect(page_without_kafka.locator("#notices h2")).to_have_text("No worker is running")
    expect(page_without_kafka.locator("#notices")).to_contain_text("The lag is unknown")
    page_without_kafka.close()

    wait_until(lambda: time.time() - stopped_at > HEARTBEAT_TIMEOUT, "a gap in the samples")
    deployment.commit_messages(make_weather_examples(20))
    expect_live_status(page)
    expect(lines).to_have_count(line_count + 1)


def test_blocked_worker_says_why_even_if_redis_is_full(deployment, url, open_page):
    deployment.commit_messages(make_weather_examples(1))
    page = open_page(url)

    deployment.stack.redis.config_set("maxmemory", 1)
    deployment.produce_messages(make_weather_examples(5))
    expect(page.locator("#notices h2")).to_have_text("A worker is blocked")
    expect(page.locator("#notices")).to_contain_text("Redis is full")
    expect(page.locator("#notices")).to_contain_text("The lag is 10 offsets.")

    deployment.stack.redis.config_set("maxmemory", 0)
    deployment.commit_messages(make_weather_examples(1))
    expect_live_status(page)


def test_outage_shows_no_figures_and_an_empty_redis_is_an_alarm_until_a_rebuild(
    deployment, url, cleanup, open_page
):
    deployment.commit_messages([*make_weather_examples(1), {"id": "last", "features": {"a": 1}}])
    worker = deployment.ensure_worker()
    earlier_page = open_page(url)
    expect_live_status(earlier_page)

    deployment.redis_server.kill()
    expect(earlier_page.locator("#notices")).to_contain_text("The values below are from")
    page = open_page(url)
    expect(page.locator("#notices h2")).to_have_text("Redis is down")
    assert not re.search(r"NaN|classes|values below", page.inner_text("body"))
    earlier_page.close()

    deployment.redis_server.start()
    assert worker.process.wait(60) == 1
    new_dashboard_page = open_page(cleanup.enter_context(deployment.serve_dashboard()))
    for current_page in (page, new_dashboard_page):
        expect(current_page.locator("#notices h2")).to_have_text("The model is gone")
        expect(current_page.locator("#notices")).to_contain_text(re.compile("import.*--rebuild"))
    new_dashboard_page.close()

    deployment.ensure_worker("--rebuild")
    expect(page.locator("#latest li", has_text="last")).to_contain_text("replayed")
    expect(page.locator("#latest li")).to_have_count(10)
    expect(page.locator("#notices section")).to_have_count(0)


def test_page_follows_a_sentinel_failover_and_keeps_its_history(
    make_stack, start_redis, cleanup, open_page
):
    primary = start_redis(["repl-diskless-sync-delay 0"])
    replica = start_redis([f"replicaof 127.0.0.1 {primary.port}"])
    replica_client = cleanup.enter_context(redis.Redis.from_url(replica.url))
    wait_until(lambda: replica_client.info()["master_link_status"] == "up", "the replication link")
    sentinel = start_redis(
        [
            f"sentinel monitor main 127.0.0.1 {primary.port} 1",
            "sentinel down-after-milliseconds main 1000",
            "sentinel failover-timeout main 2000",
        ],
        binary=find_program("redis-sentinel", "apt install redis-sentinel"),
    )
    sentinel_url = f"redis+sentinel://127.0.0.1:{sentinel.port}/main"
    stack = make_stack(redis_url=primary.url)
    worker = stack.start_worker("--redis", sentinel_url)
    settings = stack.build_settings(redis=sentinel_url)
    page = open_page(cleanup.enter_context(serve_dashboard(settings, "127.0.0.1:0")))
    stack.produce(make_weather_examples(50))
    expect(page.locator("#learned strong")).to_have_text("100")
    expect(page.locator("#accuracy polyline")).not_to_have_count(0)
    expect(page.locator("#latest li")).to_have_count(10)
    read_first_point = "async () => (await (await fetch('api/overview')).json()).chart.points[0]"
    first_point = page.evaluate(read_first_point)

    primary.kill()
    stack.produce(25 * [{"features": {"sky": "white"}, "label": "snow"}])

    expect(page.locator("#learned strong")).to_have_text("125")
    expect_live_status(page)
    expect(page.locator("#latest li").first).to_contain_text("snow")
    submit_features(page, '{"sky": "white"}')
    expect(page.locator("#try .prediction b")).to_have_text("snow")
    assert page.evaluate(read_first_point) == first_point

    worker.kill()
    expect(page.locator("#notices h2")).to_have_text("No worker is running")
