"""The metrics match their documentation, and their cardinality is bounded."""

import re
from pathlib import Path

import numpy as np
import yaml
from prometheus_client import generate_latest

from stream_nb.messages.dead_letters import REASON_CODES
from stream_nb.monitoring.health import Health
from stream_nb.monitoring.metrics import Metrics
from stream_nb.quality.counters import Counters

REPOSITORY_ROOT = Path(__file__).parents[2]
MONITORING_PAGE = (REPOSITORY_ROOT / "docs/monitoring.md").read_text()


def find_documented_rows(prefix):
    """Map each documented name that starts with `prefix` to the second column of its row."""
    return dict(re.findall(rf"^\| `({prefix}[\w:]+)` \|(.*?)\|", MONITORING_PAGE, re.MULTILINE))


def test_the_docs_list_every_metric_with_its_type_and_labels():
    metrics = Metrics("m", 1000, REASON_CODES, Health())
    metrics.register_classes(["a"])
    metrics.set_accuracy(1)
    metrics.set_retention_seconds(1)
    metrics.set_waiting_labels(1, 0)
    metrics.set_lag({("events", 0): 1})
    exposed = {
        family.name + ("_total" if family.type == "counter" else ""): [
            family.type,
            *(label for label in family.samples[0].labels if label not in ("model", "le")),
        ]
        for family in metrics.collect()
    }
    documented = {
        name: re.findall(r"\w+", type_and_labels)
        for name, type_and_labels in find_documented_rows("stream_nb_").items()
    }
    assert documented == exposed


def test_the_docs_list_every_recording_rule_and_alert():
    for file_name, name_key, prefix in (
        ("recording.yml", "record", "model"),
        ("alerts.yml", "alert", "StreamNb"),
    ):
        rule_file = REPOSITORY_ROOT / "deploy/prometheus" / file_name
        groups = yaml.safe_load(rule_file.read_text())["groups"]
        rule_names = {rule[name_key] for group in groups for rule in group["rules"]}
        assert find_documented_rows(prefix).keys() == rule_names


def test_the_series_count_stays_bounded_under_class_churn_and_no_count_is_lost():
    metrics = Metrics("m", 1000, REASON_CODES, Health())
    counters = Counters(
        {("scored", f"c{index}", f"c{index * 7 % 5000}"): 1 for index in range(5000)}
    )
    metrics.record_commit(counters, np.zeros(0, np.int64))
    samples = [sample for family in metrics.collect() for sample in family.samples]
    assert len(samples) < 4100
    for name in ("scored", "scored_as", "scores"):
        counts = [sample.value for sample in samples if sample.name == f"stream_nb_{name}_total"]
        assert sum(counts) == 5000


def test_the_ready_gauge_follows_health():
    health = Health()
    metrics = Metrics("m", 1000, REASON_CODES, health)
    assert b'stream_nb_ready{model="m"} 0.0' in generate_latest(metrics)
    health.set_ready()
    assert b'stream_nb_ready{model="m"} 1.0' in generate_latest(metrics)
