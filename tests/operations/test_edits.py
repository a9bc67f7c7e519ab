"""`relabel`, `retire` and `drop-field`, on real servers."""

import json

from stream_nb.store.client import ModelStore
from stream_nb.store.lookup import find_records
from tests.operations.tickets import (
    count_committed_messages,
    create_repairs_topic,
    dump_model_keys,
    generate_tickets,
    produce_and_wait,
    read_counts,
    start_two_workers,
)
from tests.replication.harness import ReplicaHarness, create_model
from tests.replication.test_editing import remove_secret, rename_labels, train_reference

ALIASES = {"network": "it", "access": "it"}


def generate_secret_tickets(prefix, count, **options):
    return [
        ticket | {"features": ticket["features"] | {"secret": f"zebedee-{ticket['label']}"}}
        for ticket in generate_tickets(prefix, count, **options)
    ]


def train_from_start(messages):
    """Return what `read_counts` returns for a model that never had the old names or `secret`."""
    class_counts, entries = train_reference(remove_secret(rename_labels(messages, ALIASES)))
    counts = {("classes", name): count for name, count in class_counts.items()}
    return counts | {(table, f"{token}\t{name}"): n for (table, token, name), n in entries.items()}


def test_edits_under_load_are_exact_and_survive_a_rollback_an_import_and_a_rebuild(
    make_stack, start_redis, get_report, tmp_path
):
    redis = start_redis()
    stack = create_repairs_topic(make_stack(partitions=2, redis_url=redis.url))
    workers = start_two_workers(stack)
    messages = produce_and_wait(stack, generate_secret_tickets("early", 600))
    stack.redis.save()
    produce_and_wait(stack, generate_secret_tickets("bad", 50, labeller="script"))
    counts_before = read_counts(stack)

    relabel = ("relabel", "network", "access", "--to", "it")
    preview = get_report(stack, *relabel)
    assert (preview["state"], list(preview["classes"])) == ("previewed", list(ALIASES))
    assert get_report(stack, "drop-field", "Secret")["fields"].keys() == {"secret"}
    assert read_counts(stack) == counts_before
    for index, arguments in enumerate([relabel, ("drop-field", "Secret")]):
        load = generate_secret_tickets(f"load{index}", 600)
        stack.produce(load)
        messages += load
        assert get_report(stack, *arguments, "--yes")["state"] == "applied"
        assert get_report(stack, *arguments, "--yes")["state"] == "nothing-to-do"
    workers[0].wait_until(lambda: count_committed_messages(stack) == len(messages) + 50)
    assert get_report(stack, "undo", "--labeller", "script", "--yes")["ids"] == 50
    messages += produce_and_wait(
        stack,
        [
            *({"id": f"early-{index}", "label": "network"} for index in range(40)),
            *({"id": f"early-{index}", "retract": True} for index in range(40, 80)),
            *generate_secret_tickets("late", 100),
        ],
    )
    expected_counts = train_from_start(messages)
    assert read_counts(stack) == expected_counts
    assert "zebedee" not in repr(dump_model_keys(stack))
    assert get_report(stack, "why", "early-100")["label"]["label"] in ("it", "billing")

    def wait_for_replay():
        offsets_key = stack.get_key("offsets")
        stack.workers[-1].wait_until(lambda: stack.redis.hgetall(offsets_key) == offsets, "replay")
        assert read_counts(stack) == expected_counts
        assert "zebedee" not in repr(dump_model_keys(stack))

    offsets = stack.redis.hgetall(stack.get_key("offsets"))
    redis.kill()
    redis.start()
    wait_for_replay()

    get_report(stack, "export", tmp_path / "model.zip")
    get_report(stack, "import", tmp_path / "model.zip", "--model", f"{stack.model}-copy")
    status = get_report(stack, "status", "--model", f"{stack.model}-copy")
    assert (status["relabeled"], status["dropped_fields"]) == (ALIASES, ["Secret"])
    assert status["classes"].keys() == {"it", "billing"}
    assert "secret" not in status["fields"]

    assert [worker.stop() for worker in workers] == [0, 0]
    stack.delete_keys()
    stack.start_worker("--rebuild")
    wait_for_replay()


def test_workers_lookups_and_readers_follow_edits(stack, run_cli, get_report):
    options = ("--remember-size", "256KiB", "--classes", "billing,network,access", "--with-event")
    worker = create_repairs_topic(stack).start_worker(*options)
    examples = produce_and_wait(stack, generate_secret_tickets("train", 150))
    event = {"features": {"text": "vpn dns router", "channel": "chat", "secret": "zebedee"}}
    produce_and_wait(stack, [event | {"id": "evicted"}])
    store = ModelStore(stack.build_settings())
    while find_records(store, ["evicted"]):
        produce_and_wait(stack, [{"features": {"filler": "word " * 200}}] * 100)

    def predict_event(id):
        produce_and_wait(stack, [event | {"id": id}])
        prediction = stack.read_predictions()[-1]
        report = get_report(stack, "predict", json.dumps(event["features"]))
        assert prediction["id"] == id
        assert report["probabilities"].keys() == prediction["probabilities"].keys()
        return prediction

    assert "Nothing was changed" in run_cli(stack, "retire", "network")[1]
    assert get_report(stack, "retire", "network", "--yes")["retired"] == ["network"]
    assert predict_event("retired")["probabilities"].keys() == {"billing", "access"}
    assert "Retired  network" in run_cli(stack, "status")[1]
    get_report(stack, "retire", "network", "--restore", "--yes")
    assert predict_event("restored")["prediction"] == "network"

    assert run_cli(stack, "relabel", "network", "access", "--to", "it", "--yes")[0] == 0
    assert run_cli(stack, "drop-field", "secret", "--yes")[0] == 0
    assert worker.stop() == 0
    worker = stack.start_worker(*options)
    prediction = predict_event("edited")
    assert prediction["prediction"] == "it"
    assert "secret" not in prediction["event"]["features"]
    stack.produce([{"id": "evicted", "label": "network"}])
    worker.wait_until(lambda: worker.get_metric("recovered_labels_total") == 1)
    assert read_counts(stack) == train_from_start([*examples, event | {"id": "e", "label": "it"}])
    assert "zebedee" not in repr(dump_model_keys(stack))
    assert get_report(stack, "why", "evicted")["served"]["prediction"] == "it"


def test_an_invalid_edit_is_a_one_line_error(stack, run_cli):
    ReplicaHarness(create_model(stack)).learn(list(generate_tickets("t", 20))).commit()
    stack.redis.hset(stack.get_key("meta"), "edits", '{"class_aliases": {"tax": "billing"}}')
    for arguments, expected_message in [
        (["relabel", "billing"], "Missing option --to"),
        (["relabel", "billing", "--to", " "], "empty"),
        (["relabel", "billing", "--to", "x" * 257], "longer than 256 bytes"),
        (["relabel", "biling", "--to", "x"], "Did you mean 'billing'"),
        (["relabel", "tax", "--to", "x"], "is now 'billing'"),
        (["relabel", "access", "--to", "tax"], "old name of 'billing'"),
        (["retire", "billing", "access"], "Fewer than two classes"),
        (["retire", "unknown", "--restore"], "no class 'unknown'"),
        (["drop-field", "\udcff"], "not UTF-8"),
    ]:
        exit_status, stdout, stderr = run_cli(stack, *arguments, "--yes")
        assert (exit_status, stdout, stderr.count("\n")) == (2, "", 1)
        assert expected_message in stderr
