"""Redis 8, Valkey, TLS, passwords, Sentinel and Cluster. Other tests use the system's Redis."""

from typing import NamedTuple
from urllib.parse import quote

import pytest
import redis

from scripts import servers
from stream_nb.store.commands import SCRIPT_COMMANDS, TRANSPORT_COMMANDS
from tests.faults.harness import AuditReport
from tests.support import wait_until

PASSWORD = "p@ss/w#rd"
ESCAPED_PASSWORD = quote(PASSWORD, safe="")


class SecuredRedis(NamedTuple):
    """A server that requires TLS and a password, with a URL and a client that provide them."""

    server: servers.RedisServer
    url: str
    client: redis.Redis

    @property
    def port(self):
        return self.server.port

    def run_cluster_command(self, *arguments):
        return self.client.execute_command("CLUSTER", *arguments)

    def is_replicating(self):
        return self.client.info()["master_link_status"] == "up"


@pytest.fixture
def start_secured_redis(start_redis, certificates):
    def start_server(*options, **kwargs):
        port = servers.allocate_port()
        all_options = [
            *certificates.build_redis_options(port),
            f'requirepass "{PASSWORD}"',
            f'masterauth "{PASSWORD}"',
            "repl-diskless-sync-delay 0",
            *options,
        ]
        server = start_redis(all_options, port=port, **kwargs)
        url = f"rediss://:{ESCAPED_PASSWORD}@127.0.0.1:{port}/0?{certificates.redis_query}"
        return SecuredRedis(server, url, redis.Redis.from_url(url, decode_responses=True))

    return start_server


def format_hosts(*nodes):
    return ",".join(f"127.0.0.1:{node.port}" for node in nodes)


def commit_messages(harness):
    harness.send_messages(1000)
    harness.wait_until_caught_up()


def assert_audit_passes(harness):
    """Send more messages, audit the results and check that no worker logged the password."""
    harness.send_messages(1000)
    assert harness.audit() == AuditReport()
    for worker in harness.workers:
        assert PASSWORD not in worker.read_log()
        assert ESCAPED_PASSWORD not in worker.read_log()


@pytest.mark.parametrize(
    ("package", "program_name", "version_field"),
    [
        ("redis-server=8", "redis-server", "redis_version"),
        ("valkey-server", "valkey-server", "valkey_version"),
    ],
    ids=["Redis 8", "Valkey"],
)
def test_newer_servers_count_once_across_a_restart(
    make_harness, start_redis, package, program_name, version_field
):
    server = start_redis(binary=servers.install_conda_program(package, program_name))
    harness = make_harness(partitions=2, redis_url=server.url)
    assert int(harness.redis.info()[version_field].split(".")[0]) >= 8
    harness.start_workers(2)
    commit_messages(harness)
    harness.redis.save()
    commit_messages(harness)

    server.kill()
    server.start()

    assert_audit_passes(harness)


def test_worker_runs_over_tls_with_only_its_keys_and_the_probed_commands(
    make_harness, start_secured_redis
):
    rules = " ".join(f"+{name}" for name in (*SCRIPT_COMMANDS, *TRANSPORT_COMMANDS))
    node = start_secured_redis(f'user app on ">{PASSWORD}" ~stream-nb:* {rules}')
    harness = make_harness("--redis", node.url.replace("://", "://app"), redis_url=node.url)
    harness.start_workers()

    assert_audit_passes(harness)


def test_wrong_password_is_rejected_and_not_logged(make_harness, start_secured_redis):
    url = start_secured_redis().url.replace(ESCAPED_PASSWORD, "wrong-horse")
    worker = make_harness("--redis", url).add_worker()

    status, last_line = worker.wait_for_exit()

    assert status == 2
    assert "Redis refused the login" in last_line
    assert "wrong-horse" not in worker.read_log()


def test_certificate_of_an_unknown_authority_is_not_trusted(make_harness, start_secured_redis):
    node = start_secured_redis("tls-auth-clients no")
    worker = make_harness("--redis", node.url.partition("?")[0]).add_worker()

    worker.wait_until(lambda: "CERTIFICATE_VERIFY_FAILED" in worker.http_get("/readyz")[1])

    assert node.client.dbsize() == 0


def test_worker_follows_a_sentinel_failover_to_a_lagging_replica(
    make_harness, start_secured_redis, certificates
):
    primary = start_secured_redis()
    replica = start_secured_redis(f"replicaof 127.0.0.1 {primary.port}")
    wait_until(replica.is_replicating, "the replication link")
    sentinel = start_secured_redis(
        f"sentinel monitor main 127.0.0.1 {primary.port} 1",
        f'sentinel auth-pass main "{PASSWORD}"',
        "sentinel down-after-milliseconds main 1000",
        "sentinel failover-timeout main 2000",
        binary=servers.find_program("redis-sentinel", "apt install redis-sentinel"),
    )
    unavailable_node = start_secured_redis()
    unavailable_node.server.kill()
    hosts = format_hosts(unavailable_node, sentinel)
    query = f"{certificates.redis_query}&sentinel_password={ESCAPED_PASSWORD}"
    url = f"rediss+sentinel://:{ESCAPED_PASSWORD}@{hosts}/main/0?{query}"
    harness = make_harness("--redis", url, redis_url=primary.url)
    harness.start_workers()
    commit_messages(harness)
    wait_until(lambda: replica.client.exists(harness.stack.get_key("offsets")), "replication")

    # Break replication, so that the replica misses the next commits.
    replica.client.config_set("masterauth", "wrong password")
    primary.client.client_kill_filter(_type="replica")
    commit_messages(harness)
    primary.server.kill()
    harness.switch_redis(replica.client)

    assert_audit_passes(harness)
    assert "Redis is behind the group" in harness.workers[0].read_log()


def test_worker_follows_a_cluster_slot_migration_and_failover(
    make_harness, start_secured_redis, certificates
):
    bus_ports = [servers.allocate_port() for _ in range(3)]
    nodes = [
        start_secured_redis("cluster-enabled yes", f"cluster-port {bus_port}")
        for bus_port in bus_ports
    ]
    node_ids = [node.run_cluster_command("MYID") for node in nodes]
    source, target, replica = nodes
    source_id, target_id, _ = node_ids
    source.run_cluster_command("ADDSLOTSRANGE", 0, 16383)
    for node, peer_index in [(source, 1), (source, 2), (target, 2)]:
        node.run_cluster_command("MEET", "127.0.0.1", nodes[peer_index].port, bus_ports[peer_index])
    wait_until(
        lambda: all(
            node_id in node.run_cluster_command("NODES") for node in nodes for node_id in node_ids
        ),
        "the nodes to discover each other",
    )
    replica.run_cluster_command("REPLICATE", target_id)
    wait_until(
        lambda: all("cluster_state:ok" in node.run_cluster_command("INFO") for node in nodes),
        "the cluster",
    )
    hosts = format_hosts(target, source)
    url = f"rediss+cluster://:{ESCAPED_PASSWORD}@{hosts}?{certificates.redis_query}"
    harness = make_harness("--redis", url, redis_url=source.url)
    [worker] = harness.start_workers()
    commit_messages(harness)

    # Migrate as a resharding does, with a period in which the model's keys are on two nodes.
    hash_slot = source.run_cluster_command("KEYSLOT", harness.stack.get_key("meta"))
    target.run_cluster_command("SETSLOT", hash_slot, "IMPORTING", source_id)
    source.run_cluster_command("SETSLOT", hash_slot, "MIGRATING", target_id)
    while keys := source.run_cluster_command("GETKEYSINSLOT", hash_slot, 2):
        source.client.migrate("127.0.0.1", target.port, keys, 0, 5000, auth=PASSWORD)
        harness.wait_until(lambda: worker.get_metric("recoveries_total"), "a recovery")
    for node in (target, source):
        node.run_cluster_command("SETSLOT", hash_slot, "NODE", target_id)
    harness.switch_redis(target.client)
    commit_messages(harness)

    wait_until(replica.is_replicating, "the replication link")
    wait_until(lambda: replica.client.dbsize() > 5, "replication")
    target.server.kill()
    replica.run_cluster_command("FAILOVER", "TAKEOVER")
    harness.switch_redis(replica.client)

    assert_audit_passes(harness)
