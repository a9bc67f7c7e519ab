import pytest

from stream_nb.errors import UsageError
from stream_nb.kafka.config import build_consumer_config, build_producer_config
from stream_nb.settings import Settings


def build_configs(overrides):
    settings = Settings(kafka_consumer=overrides, kafka_producer=overrides)
    return build_consumer_config(settings), build_producer_config(settings)


@pytest.mark.parametrize(
    "setting",
    [
        "enable.auto.commit=true",
        "isolation.level=read_uncommitted",
        "auto.offset.reset=latest",
        "group.id=mine",
        "acks=1",
        "request.required.acks=0",
        "topic.acks=0",
        "enable.idempotence=false",
        "transactional.id=mine",
    ],
)
def test_setting_that_would_break_a_guarantee_is_rejected_by_name(setting):
    with pytest.raises(UsageError, match=setting):
        build_configs(dict([setting.split("=")]))


def test_other_settings_pass_through_and_override_the_defaults():
    consumer, producer = build_configs({"acks": "-1", "linger.ms": "3", "fetch.wait.max.ms": "7"})

    assert consumer["fetch.wait.max.ms"] == "7"
    assert producer["linger.ms"] == "3"
