"""The shipped rules and panels, on a real Prometheus that scrapes real workers."""

import json
import math
import random
import re
import subprocess
import time
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import urlopen

import pytest
import yaml

from scripts import servers
from tests.support import wait_until

DEPLOY_DIRECTORY = Path(__file__).parents[2] / "deploy"
PROMETHEUS_DIRECTORY = DEPLOY_DIRECTORY / "prometheus"
INSTALL_HINT = "apt install prometheus"


def load_yaml(file_name):
    return yaml.safe_load((PROMETHEUS_DIRECTORY / file_name).read_text())


def load_rules(file_name):
    return [rule for group in load_yaml(file_name)["groups"] for rule in group["rules"]]


class PrometheusServer(servers.Server):
    """Prometheus with the shipped configuration, but static `targets` and shorter intervals."""

    def __init__(self, directory, targets):
        super().__init__(directory, None)
        self.targets = targets

    def prepare_command(self):
        config = load_yaml("prometheus.yml")
        config["global"] = {"scrape_interval": "200ms", "evaluation_interval": "500ms"}
        for file_name in config["rule_files"]:
            groups = [group | {"interval": "500ms"} for group in load_yaml(file_name)["groups"]]
            (self.directory / file_name).write_text(yaml.safe_dump({"groups": groups}))
        [job] = config["scrape_configs"]
        del job["dns_sd_configs"]
        job["static_configs"] = [{"targets": self.targets}]
        (self.directory / "prometheus.yml").write_text(yaml.safe_dump(config))
        return [
            servers.find_program("prometheus", INSTALL_HINT),
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=data",
            f"--web.listen-address=127.0.0.1:{self.port}",
        ]

    def is_ready(self):
        return b"ready to receive web requests" in self.log_path.read_bytes()

    def call_api(self, path, **parameters):
        url = f"http://127.0.0.1:{self.port}/api/v1/{path}?{urlencode(parameters)}"
        with urlopen(url) as response:
            return json.load(response)["data"]

    def query_values(self, query):
        """Return the values of the instant `query`, excluding NaN."""
        result = self.call_api("query", query=query)["result"]
        values = [float(series["value"][1]) for series in result]
        return [value for value in values if not math.isnan(value)]

    def query_sum(self, query):
        return sum(self.query_values(query))


@pytest.mark.parametrize(
    "arguments",
    ["check config prometheus.yml", "test rules tests.yml", "test rules tests-daily.yml"],
)
def test_promtool_passes(arguments):
    command = [servers.find_program("promtool", INSTALL_HINT), *arguments.split()]
    result = subprocess.run(command, cwd=PROMETHEUS_DIRECTORY, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_each_alert_has_an_action_and_is_tested_both_firing_and_inactive():
    tests = load_yaml("tests.yml")["tests"] + load_yaml("tests-daily.yml")["tests"]
    cases = [case for test in tests for case in test.get("alert_rule_test", ())]
    for rule in load_rules("alerts.yml"):
        assert rule["annotations"].keys() == {"summary", "action"}
        firing_states = {
            bool(case["exp_alerts"]) for case in cases if case["alertname"] == rule["alert"]
        }
        assert firing_states == {True, False}, rule["alert"]


def generate_examples(count, first_index):
    """Yield `count` (id, features, label) tuples, with 25% label noise."""
    rng = random.Random(first_index)
    for index in range(first_index, first_index + count):
        sky = rng.choice(["gray", "clear"])
        is_wet = (sky == "gray") != (rng.random() < 0.25)
        yield f"d{index}", {"sky": sky}, "wet" if is_wet else "dry"


def produce_round_robin(stack, messages):
    for partition in range(2):
        stack.produce(messages[partition::2], partition=partition)


def list_shipped_queries():
    """Return the queries of every Grafana panel and annotation, recording rule and alert."""
    dashboard = json.loads((DEPLOY_DIRECTORY / "grafana/dashboards/stream-nb.json").read_text())
    panel_targets = [target for panel in dashboard["panels"] for target in panel["targets"]]
    return [
        *(target["expr"] for target in [*panel_targets, *dashboard["annotations"]["list"]]),
        *(rule["record"] for rule in load_rules("recording.yml")),
        # An alert has data only while it fires, so its selectors are queried instead.
        *(
            selector
            for rule in load_rules("alerts.yml")
            for selector in re.findall(r"(?:[\w:]*stream_nb_[\w:]+|\bup)(?:{.*?})?", rule["expr"])
        ),
    ]


def test_prometheus_agrees_with_an_independent_count_and_every_query_has_data(
    make_stack, cleanup, tmp_path
):
    stack = make_stack(partitions=2)
    workers = [stack.start_worker(wait=False) for _ in range(2)]
    for worker in workers:
        worker.wait_until_ready()
    produce_round_robin(
        stack,
        [
            {"features": features, "label": label}
            for _, features, label in generate_examples(200, 0)
        ],
    )
    wait_until(
        lambda: sum(worker.get_metric("messages_total") for worker in workers) == 200,
        "the examples",
    )
    targets = [worker.listen for worker in workers]
    prometheus = cleanup.enter_context(PrometheusServer(tmp_path / "prometheus", targets))
    wait_until(
        lambda: prometheus.query_values("count(stream_nb_consumer_lag) by (instance)") == [1, 1],
        "one partition per worker",
    )
    # The predictions for examples are not published, so only later events are compared.
    correct_query = 'stream_nb_scores_total{result="right"}'
    initial_correct_count = prometheus.query_sum(correct_query)

    events = list(generate_examples(1000, 200))
    produce_round_robin(
        stack, [{"id": event_id, "features": features} for event_id, features, _ in events]
    )
    predicted_classes = {
        message["id"]: message["prediction"] for message in stack.read_predictions(min_count=1000)
    }
    produce_round_robin(stack, [{"id": event_id, "label": label} for event_id, _, label in events])
    correct_count = sum(predicted_classes[event_id] == label for event_id, _, label in events)
    wait_until(lambda: prometheus.query_sum("stream_nb_messages_total") == 2200, "all the messages")

    assert prometheus.query_values("sum by (instance) (stream_nb_predictions_total)") == [500, 500]
    assert prometheus.query_sum("stream_nb_scored_total") == 1200
    assert prometheus.query_sum(correct_query) - initial_correct_count == correct_count
    assert prometheus.query_sum("stream_nb_correct_total") == prometheus.query_sum(correct_query)
    # rate() extrapolates by up to one scrape interval at each end: under 5% with 40 samples.
    sample_count_query = "min(count_over_time(stream_nb_ready[1m])) > 45"
    wait_until(lambda: prometheus.query_values(sample_count_query), "more than 45 samples")
    message_rate = prometheus.query_sum("model:stream_nb_messages:rate1m")
    assert message_rate * 60 == pytest.approx(2000, rel=0.05)
    accuracy = prometheus.query_sum("model:stream_nb_accuracy:ratio_rate10m")
    assert accuracy == pytest.approx(correct_count / 1000, abs=0.005)
    print(
        f"Expected 2000 messages at accuracy {correct_count / 1000}; "
        f"Prometheus has {message_rate * 60:.0f} at {accuracy:.4f}"
    )

    rng = random.Random(1)
    drifted_examples = [
        {"features": {"sky": "gray"}, "label": f"c{rng.randrange(9)}"} for _ in range(2000)
    ]
    produce_round_robin(stack, [*drifted_examples, b"{oops"])
    for alert in ("StreamNbDrift", "StreamNbDeadLetters"):
        alert_query = f'ALERTS{{alertname="{alert}"}}'
        wait_until(lambda query=alert_query: prometheus.query_values(query), alert)

    for template in list_shipped_queries():
        query = template.replace("$model", stack.model).replace("$__rate_interval", "1m")
        wait_until(
            lambda query=query: prometheus.query_values(query), f"data for {query}", timeout=10
        )
    groups = prometheus.call_api("rules")["groups"]
    assert {rule["health"] for group in groups for rule in group["rules"]} == {"ok"}
    assert not prometheus.query_values('ALERTS{alertname=~"StreamNb(Down|WorkerDown|Stuck)"}')
    assert prometheus.call_api("label/model/values", end=time.time()) == [stack.model]
