"""How the command line, the environment and the config file become `Settings`."""

import dataclasses

import pytest

from stream_nb.cli import run
from stream_nb.cli.command import SettingOption
from stream_nb.settings import Settings


def test_no_options_give_the_defaults(parse_settings):
    assert parse_settings() == Settings()


def test_the_defaults_in_help_equal_the_defaults_of_settings(parse_settings):
    arguments = []
    for option in run.run.params:
        if isinstance(option, SettingOption) and not option.is_flag and option.default:
            for value in option.default if option.multiple else [option.default]:
                arguments += [option.opts[0], value]
    assert "512MiB" in arguments
    assert parse_settings(*arguments) == Settings()


def test_every_setting_is_an_option_of_run():
    option_names = {option.name for option in run.run.params} | {"kafka_consumer", "kafka_producer"}
    option_names |= {"class_min_confidences", "tokenizer_version"}  # derived, not set directly
    option_names |= {
        "class_aliases",
        "retired_classes",
        "embedding_digest",
    }  # stored with the model
    assert {field.name for field in dataclasses.fields(Settings)} <= option_names


def test_an_argument_overrides_the_environment_which_overrides_the_file(
    parse_settings, write_config
):
    config_arguments = write_config('model = "file"\noutput = "file"\ntop = 3\n')
    env = {"STREAM_NB_MODEL": "env", "STREAM_NB_OUTPUT": "env"}
    settings = parse_settings("--model", "argument", *config_arguments, env=env)
    assert (settings.model, settings.output, settings.top) == ("argument", "env", 3)


def test_costs_and_thresholds_are_set_by_class_from_any_source(parse_settings, write_config):
    arguments = ["--min-confidence", "0.8", "--min-confidence", "<=50K=0.9", "--cost", "a b=20"]
    env = {"STREAM_NB_MIN_CONFIDENCE": "0.8,<=50K=0.9", "STREAM_NB_COST": "a b=20"}
    config = write_config('min-confidence = [0.8, "<=50K=0.9"]\n[cost]\n"a b" = 20\n')
    expected = Settings(
        min_confidence=0.8, class_min_confidences=(("<=50K", 0.9),), costs=(("a b", 20),)
    )
    assert parse_settings(*arguments) == expected
    assert parse_settings(env=env) == expected
    assert parse_settings(*config) == expected


def test_the_environment_can_name_the_config_file(parse_settings, write_config):
    _, path = write_config("with_event = true\nalpha = 0\n")
    settings = parse_settings(env={"STREAM_NB_CONFIG": str(path)})
    assert (settings.with_event, settings.alpha) == (True, 0)


def test_an_empty_variable_counts_as_unset(parse_settings):
    env = {"STREAM_NB_LABELS": "", "STREAM_NB_INPUT": "", "STREAM_NB_KAFKA_SASL_USERNAME": ""}
    assert parse_settings(env=env) == Settings()


@pytest.mark.parametrize(("text", "expected"), [("true", True), ("1", True), ("False", False)])
def test_a_flag_in_the_environment_is_parsed_as_a_boolean(parse_settings, text, expected):
    assert parse_settings(env={"STREAM_NB_REBUILD": text}).rebuild is expected


def test_lists_parse_identically_from_every_source(parse_settings, write_config):
    results = [
        parse_settings("--input", "a", "--input", "b", "--classes", "no way, yes"),
        parse_settings("--input", "a,b,a", "--classes", "no way", "--classes", "yes"),
        parse_settings(env={"STREAM_NB_INPUT": "a, b", "STREAM_NB_CLASSES": "no way,yes"}),
        parse_settings(*write_config('input = ["a", "b"]\nclasses = "no way,yes"')),
    ]
    assert results == [Settings(input=("a", "b"), classes=("no way", "yes"))] * 4


def test_a_list_in_the_file_may_contain_commas_and_numbers(parse_settings, write_config):
    settings = parse_settings(*write_config('classes = ["a, b", 1, true]'))
    assert settings.classes == ("a, b", "1", "true")


def test_field_rules_parse_identically_from_every_source(parse_settings, write_config):
    results = [
        parse_settings("--field", "http.status:Category", "--field", "k8s:*:ignore"),
        parse_settings(env={"STREAM_NB_FIELD": "http.status:category,k8s:*:ignore"}),
        parse_settings(*write_config('field = ["http.status:category", "k8s:*:ignore"]')),
        parse_settings(*write_config('[field]\nhttp.status = "category"\n"k8s:*" = "ignore"')),
    ]
    expected = (("http.status", "category"), ("k8s:*", "ignore"))
    assert {settings.fields for settings in results} == {expected}


def test_a_file_may_have_a_bom_crlf_and_mixed_case_keys(parse_settings, write_config):
    config_arguments = write_config('\ufeffmodel = "a"\r\nDead_Letter = "b"\r\n')
    assert parse_settings(*config_arguments).dead_letter == "b"


@pytest.mark.parametrize(
    ("field_name", "text", "expected"),
    [
        ("remember", "90s", 90),
        ("remember", "1.5h", 5400),
        ("remember", "30d", 30 * 86400),
        ("remember_size", "512MiB", 512 * 2**20),
        ("remember_size", "2 GB", 2 * 10**9),
        ("max_message_size", "4096", 4096),
        ("max_tokens", "1_000_000", 10**6),
        ("scorer", "Textbook", "textbook"),
        ("listen", "9000", "127.0.0.1:9000"),
    ],
)
def test_units_and_common_notations_are_parsed(parse_settings, field_name, text, expected):
    settings = parse_settings(f"--{field_name.replace('_', '-')}", text)
    assert getattr(settings, field_name) == expected


def test_librdkafka_properties_are_merged_key_by_key(parse_settings, write_config):
    config_arguments = write_config(
        '[librdkafka]\nclient.id = "file"\n"client.rack" = "file"\nlinger.ms = 7\n'
    )
    env = {
        "STREAM_NB_KAFKA_CLIENT_ID": "env",
        "STREAM_NB_KAFKA_CLIENT_RACK": "env",
        "STREAM_NB_KAFKA_CONSUMER_FETCH_MIN_BYTES": "9",
        "STREAM_NB_KAFKA_PRODUCER_LINGER_MS": "8",
    }
    settings = parse_settings(*config_arguments, "-X", "client.id=a=b,c", env=env)
    common = {"client.id": "a=b,c", "client.rack": "env"}
    assert settings.kafka_consumer == common | {"linger.ms": "7", "fetch.min.bytes": "9"}
    assert settings.kafka_producer == common | {"linger.ms": "8"}


def test_kubernetes_service_variables_are_ignored(parse_settings, caplog):
    env = {}
    for service in ("STREAM_NB", "STREAM_NB_KAFKA", "STREAM_NB_REDIS"):
        env |= {
            f"{service}_SERVICE_HOST": "10.0.0.1",
            f"{service}_SERVICE_PORT": "9092",
            f"{service}_SERVICE_PORT_METRICS": "9092",
            f"{service}_PORT": "tcp://10.0.0.1:9092",
            f"{service}_PORT_9092_TCP": "tcp://10.0.0.1:9092",
            f"{service}_PORT_9092_TCP_ADDR": "10.0.0.1",
        }
    assert parse_settings(env=env) == Settings()
    assert not caplog.records


def test_a_misspelled_variable_logs_a_warning(parse_settings, caplog):
    parse_settings(env={"STREAM_NB_MODLE": "a", "STREAM_NB_IMAGE_TAG": "1"})
    assert caplog.messages == ["STREAM_NB_MODLE is not a setting. Did you mean STREAM_NB_MODEL?"]


def test_the_file_may_contain_the_options_of_other_commands(parse_settings, write_config):
    assert parse_settings(*write_config("seconds = 10\njson = true")) == Settings()


def assert_usage_error(result, *expected_fragments):
    exit_status, stdout, stderr = result
    assert (exit_status, stdout) == (2, "")
    assert stderr.startswith("Error: ")
    assert stderr.count("\n") == 1
    for fragment in expected_fragments:
        assert fragment in stderr


@pytest.mark.parametrize(
    ("arguments", "expected_fragments"),
    [
        (["--output", "events"], ["'events' is both --input and --output"]),
        (["--dead-letter", "b", "--labels", "b"], ["--labels and --dead-letter"]),
        (["--review", "predictions"], ["--output and --review"]),
        (["--output", "stream-nb.default.repairs"], ["repairs"]),
        (["--model", "a{b}"], ["--model", "Redis keys"]),
        (["--model", ""], ["--model"]),
        (["--input", "my events"], ["--input", "Kafka topic"]),
        (["--input", ","], ["--input"]),
        (["--remember", "30"], ["--remember", "30d"]),
        (["--remember", "1M"], ["--remember", "15m"]),
        (["--remember-size", "lots"], ["512MiB"]),
        (["--remember-size", "0"], ["512MiB"]),
        (["--alpha", "-1"], ["0 or more"]),
        (["--alpha", "nan"], ["0 or more"]),
        (["--min-confidence", "80"], ["from 0 to 1"]),
        (["--min-confidence", "=0.8"], ["no class"]),
        (["--cost", "fraud=0"], ["above 0"]),
        (["--cost", "20"], ["CLASS=NUMBER"]),
        (["--top", "0"], ["--top"]),
        (["--field", "port"], ["NAME:KIND", "category"]),
        (["--listen", "localhost"], ["HOST:PORT"]),
        (["--redis", "localhost:6379"], ["redis://localhost:6379/0"]),
        (["--scorer", "best"], ["adaptive"]),
        (["--modle", "a"], ["--model", "--help"]),
        (["--config", "missing.toml"], ["missing.toml", "No such file"]),
    ],
)
def test_an_invalid_option_is_rejected_in_one_line_with_a_hint(
    run_cli, arguments, expected_fragments
):
    assert_usage_error(run_cli("run", *arguments), *expected_fragments)


@pytest.mark.parametrize(
    ("toml", "expected_fragments"),
    [
        ('modle = "a"', ["unknown key, 'modle'", "Did you mean 'model'?"]),
        ("model = a", ["not TOML", "line 1"]),
        ("top = 1.5", ["'top' in the --config file", "not an integer"]),
        ('model = ["a", "b"]', ["'model'", "one value"]),
        ('[kafka]\nservers = "a"', ["table for 'kafka'"]),
        ('dead-letter = "a"\ndead_letter = "b"', ["twice"]),
        ('config = "other.toml"', ["unknown key"]),
        ("input = []", ["'input'", "empty"]),
    ],
)
def test_an_invalid_file_is_rejected_in_one_line_with_a_hint(
    run_cli, write_config, toml, expected_fragments
):
    assert_usage_error(run_cli("run", *write_config(toml)), *expected_fragments)


def test_the_error_for_an_invalid_variable_names_the_variable(run_cli):
    assert_usage_error(run_cli("run", env={"STREAM_NB_REMEMBER": "soon"}), "STREAM_NB_REMEMBER")


def test_the_error_for_a_misspelled_command_suggests_the_closest_one(run_cli):
    assert_usage_error(run_cli("tabel"), "'table'")


@pytest.mark.parametrize(
    "arguments",
    [
        ["--redis", "redis://app:hunter2/x@localhost"],
        ["--redis", "redis://app:hunter2 x@localhost"],
        ["--redis", "app:hunter2@localhost"],
        ["--schema-registry", "https://app:hunter2#x@localhost"],
        ["--model", "redis://app:hunter2@localhost"],
        ["-X", "sasl.password:hunter2"],
        ["sasl.password=hunter2"],
    ],
)
def test_a_usage_error_never_shows_a_password(run_cli, arguments):
    result = run_cli("run", *arguments)
    assert_usage_error(result)
    assert "hunter2" not in result[2]


def test_the_repr_of_settings_contains_no_password(parse_settings):
    url_suffix = "://app:hunter2@localhost"
    settings = parse_settings(
        *("--redis", f"redis{url_suffix}", "--schema-registry", f"http{url_suffix}"),
        *("-X", "sasl.password=hunter2"),
    )
    assert "hunter2" not in repr(settings)
