"""Redis servers that lack a command, limit a request's size or redirect to IP addresses."""

import json
import re
from contextlib import closing
from importlib.resources import files
from itertools import product

import pytest
import redis
from msgspec import Raw

from scripts import servers
from stream_nb.errors import FatalError, RetriableError
from stream_nb.operations.export import export_model, import_model
from stream_nb.replication.partial_replica import load_partial_replica
from stream_nb.settings import Settings
from stream_nb.store.client import ModelStore
from stream_nb.store.commands import SCRIPT_COMMANDS, TRANSPORT_COMMANDS
from stream_nb.store.commit_script import CommitScriptBuilder
from stream_nb.store.scripts import build_script_call
from tests.faults.instrumented_worker import InstrumentedWorker
from tests.faults.security import Certificates
from tests.learner.streams import make_example
from tests.replication.harness import ReplicaHarness, create_model
from tests.support import wait_until

SERVER_PACKAGES = {
    "Redis 6.2": ("redis-server=6.2", "redis-server"),
    "system": None,
    "Valkey": ("valkey-server", "valkey-server"),
}


@pytest.fixture(params=SERVER_PACKAGES)
def each_server_stack(request, make_stack, start_redis):
    """A stack on the oldest supported server, the system's and Valkey."""
    package = SERVER_PACKAGES[request.param]
    server = start_redis(binary=package and servers.install_conda_program(*package))
    return make_stack(redis_url=server.url)


def restrict_user(stack, *rules):
    """Give the user `app` everything except what `rules` remove, and return its URL."""
    stack.redis.execute_command("ACL SETUSER app reset on >secret ~stream-nb:* +@all", *rules)
    return stack.redis_url.replace("//", "//app:secret@")


def test_scripts_use_only_probed_commands():
    scripts = [file for file in files("stream_nb.store").iterdir() if file.name.endswith(".lua")]
    source = "".join(script.read_text() for script in scripts)

    first_arguments = set(re.findall(r"redis\.p?call\(\s*([^,()]+)", source))

    assert "'HSET'" in first_arguments
    # `unpack` runs commands that CommitScriptBuilder or the probe took from SCRIPT_COMMANDS.
    assert first_arguments <= {"unpack", *(f"'{name}'" for name in SCRIPT_COMMANDS)}


def test_probe_names_each_denied_command_and_leaves_no_key(each_server_stack):
    stack = each_server_stack
    ModelStore(stack.build_settings()).check_writable()

    for name in (*SCRIPT_COMMANDS, *TRANSPORT_COMMANDS):
        command = name.partition("|")[0]
        store = ModelStore(stack.build_settings(redis=restrict_user(stack, f"-{command}")))
        with closing(store), pytest.raises(FatalError, match=rf"(?i)\b{command}\b"):
            store.check_writable()

    wait_until(lambda: stack.redis.keys() == [], "the probe's lock to expire", timeout=5)


def test_worker_and_doctor_refuse_a_server_without_a_command(make_stack, start_redis):
    stack = make_stack(redis_url=start_redis(['rename-command COPY ""']).url)  # as in Redis 6.0
    url = restrict_user(stack, "-@stream")

    status, last_line = InstrumentedWorker(stack, "--redis", url).wait_for_exit()
    report = json.loads(stack.run_command("doctor", "--json", "--redis", url).stdout)

    [finding] = [check["detail"] for check in report["checks"] if check["status"] == "problem"]
    assert status == 1
    for message in (last_line, finding):
        assert "COPY, XADD, XRANGE" in message
        assert "6.2" in message
    assert stack.redis.keys() == []


def test_command_that_is_denied_after_the_probe_stops_a_commit_before_its_first_write(
    make_stack, start_redis
):
    stack = make_stack(redis_url=start_redis().url)
    worker = ReplicaHarness(create_model(stack, redis=restrict_user(stack)))
    meta = stack.redis.hgetall(stack.get_key("meta"))
    stack.redis.execute_command("ACL SETUSER app -xadd")

    with pytest.raises(FatalError, match="XADD"):
        worker.learn([make_example("a", "x", "yes")]).commit()

    assert stack.read_class_counts() == {}
    assert stack.redis.hgetall(stack.get_key("meta")) == meta


def test_error_inside_a_script_is_fatal_and_a_partial_commit_is_never_loaded(each_server_stack):
    stack = each_server_stack
    settings = create_model(stack)
    worker = ReplicaHarness(settings)
    with pytest.raises(FatalError, match="failed to run"):
        worker.replica.store.run_script("read_ranges", [], ["not JSON"])
    stack.redis.xadd(stack.get_key("log"), {"a": 1}, f"{2**60}-0")  # every later XADD fails

    with pytest.raises(FatalError, match=r"only part of a commit.*XADD"):
        worker.learn([make_example("a", "x", "yes")]).commit()

    with pytest.raises(FatalError, match=r"only part of a commit.*--rebuild"):
        ReplicaHarness(settings)


@pytest.mark.parametrize("state", ["full", "replica"])
def test_script_that_a_transient_state_rejects_is_retriable(each_server_stack, state):
    stack = each_server_stack
    worker = ReplicaHarness(create_model(stack)).learn([make_example("a", "x", "yes")])
    checkpoint = worker.build_checkpoint()
    store = worker.replica.store
    if state == "full":
        stack.redis.config_set("maxmemory", 1)
    else:
        stack.redis.replicaof("127.0.0.1", servers.allocate_port())

    with pytest.raises(RetriableError):
        store.commit(checkpoint.parent_position, checkpoint.script)
    with pytest.raises(RetriableError):
        store.check_writable()

    stack.redis.config_set("maxmemory", 0)
    stack.redis.replicaof("no", "one")
    assert store.commit(checkpoint.parent_position, checkpoint.script)


def test_commit_may_have_more_keys_and_values_than_fit_in_a_request(each_server_stack):
    store = ModelStore(create_model(each_server_stack))
    values = {store.keys.get_segment_key(str(index)): b"\0\xff%d" % index for index in range(5000)}
    script = CommitScriptBuilder(store.keys)
    for key, value in values.items():
        script._append_value(key, value)

    assert store.commit(store.require_snapshot().position, script)

    assert store.redis.mget(list(values)) == list(values.values())
    assert len(build_script_call("commit", script.keys, script.arguments).arguments) < 2000


def test_no_request_has_more_than_3999_arguments(make_stack, start_redis, tmp_path):
    server = start_redis(["slowlog-log-slower-than 0", "slowlog-max-len 1000000"])
    stack = make_stack(redis_url=server.url)
    settings = create_model(stack, max_fields=5000)
    words = ["".join(letters) for letters in product("bcdfghjklmnpqrtvw", repeat=3)][:4200]
    text = {"text": " ".join(words)}
    worker = ReplicaHarness(settings)
    for label, features in enumerate([text, text, dict.fromkeys(words, "x")]):
        worker.learn([{"id": str(label), "features": features, "label": str(label)}]).commit()

    export_model(settings, tmp_path / "export.zip")
    copy_settings = stack.build_settings(model="copy", max_fields=5000)
    import_model(copy_settings, tmp_path / "export.zip")
    load_partial_replica(copy_settings, Raw(json.dumps({"text": " ".join(words[:1000])})))

    tables = stack.redis.smembers(stack.get_key("tables"))
    assert len(tables) > 4200
    assert stack.redis.smembers("stream-nb:{copy}:tables") == tables
    # The slow log keeps 31 arguments of a command, and counts the others.
    entries = redis.Redis.from_url(stack.redis_url).slowlog_get(10**6)
    omitted_counts = {
        (entry["command"].split()[0], int(match[1]))
        for entry in entries
        if (match := re.search(rb"\((\d+) more arguments\)$", entry["command"]))
    }
    assert {name for name, count in omitted_counts if count > 1000} >= {
        b"HSET",
        b"HMGET",
        b"EVALSHA",
    }
    assert max(count for _, count in omitted_counts) + 31 <= 3999


def test_tls_cluster_that_redirects_to_an_ip_address_names_the_setting(start_redis, tmp_path):
    certificates = Certificates(tmp_path, "DNS:localhost")
    ports = [(servers.allocate_port(), servers.allocate_port()) for _ in range(2)]
    clients = []
    for port, bus_port in ports:
        options = ["cluster-enabled yes", f"cluster-port {bus_port}"]
        start_redis([*certificates.build_redis_options(port), *options], port=port)
        url = f"rediss://localhost:{port}?{certificates.redis_query}"
        clients.append(redis.Redis.from_url(url))
    clients[0].execute_command("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
    clients[0].execute_command("CLUSTER", "MEET", "127.0.0.1", *ports[1])
    wait_until(
        lambda: all(b"state:ok" in client.execute_command("CLUSTER", "INFO") for client in clients),
        "the cluster",
    )
    url = url.replace("rediss", "rediss+cluster", 1)

    with pytest.raises(RetriableError, match=r"IP address mismatch.*ssl_check_hostname=false"):
        ModelStore(Settings(redis=url)).check_writable()
    ModelStore(Settings(redis=f"{url}&ssl_check_hostname=false")).check_writable()
