"""The container definitions, as far as they can be tested without Docker or a cluster."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from scripts import servers
from tests.support import wait_until
from tests.support.api import post_json
from tests.support.worker import build_environment

REPOSITORY_ROOT = Path(__file__).parents[2]
API_TOKEN = "s3cret"


def read_output(*command):
    result = subprocess.run(command, cwd=REPOSITORY_ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def convert_redis_arguments(command):
    """Return the `--name value` arguments of a redis-server `command` as redis.conf lines."""
    return [
        f"{name.removeprefix('--')} {value}"
        for name, value in zip(command[1::2], command[2::2], strict=True)
    ]


@contextmanager
def run_process_group(command, env):
    """Run `command` in a new process group, and kill the group, with any pipeline, on exit."""
    with subprocess.Popen(command, env=env, process_group=0) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture(scope="module")
def compose_services():
    """The services as `docker compose config` resolves them."""
    compose = servers.install_conda_program("docker-compose", "docker-compose")
    command = ["env", f"STREAM_NB_TOKEN={API_TOKEN}", compose, "--profile=demo", "--profile=api"]
    return json.loads(read_output(*command, "config", "--format=json"))["services"]


@pytest.fixture(scope="module")
def kubernetes_resources():
    kustomize = servers.install_conda_program("kustomize", "kustomize")
    return list(yaml.safe_load_all(read_output(kustomize, "build", "deploy/kubernetes")))


def test_compose_pins_images_checks_health_and_binds_to_loopback(compose_services):
    for name, service in compose_services.items():
        assert service["image"].partition(":")[2].count(".") == 2, name
        assert "healthcheck" in service or service["profiles"] == ["demo"], name
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", ())), name
        bind_mounts = [volume for volume in service.get("volumes", ()) if volume["type"] == "bind"]
        assert all(Path(mount["source"]).exists() for mount in bind_mounts), name
    worker_keys = compose_services["worker"].keys()
    assert not {"ports", "container_name"} & worker_keys, "these keys prevent scaling"


def test_kubernetes_resources_match_their_schemas(kubernetes_resources):
    for resource in kubernetes_resources:
        kubernetes_validate.validate(resource, "1.37", strict=True)


def test_pods_are_unprivileged_and_have_a_memory_limit(kubernetes_resources):
    pods = [
        resource["spec"]["template"]["spec"]
        for resource in kubernetes_resources
        if resource["kind"] == "Deployment"
    ]
    assert len(pods) == 3
    for pod in pods:
        assert pod["securityContext"]["runAsNonRoot"]
        [main_container] = pod["containers"]
        assert "livenessProbe" in main_container
        for container in [main_container, *pod["initContainers"]]:
            assert container["securityContext"]["readOnlyRootFilesystem"]
            assert container["resources"]["limits"]["memory"]


def test_compose_services_work_with_their_own_commands_and_environment(
    compose_services, kafka, start_redis, make_stack, cleanup
):
    """Only the addresses are replaced, and the names that would collide on the shared Kafka."""
    redis = start_redis(convert_redis_arguments(compose_services["redis"]["command"]))
    stack = make_stack(redis_url=redis.url)
    worker_address = f"127.0.0.1:{servers.allocate_port()}"
    dashboard_address = f"127.0.0.1:{servers.allocate_port()}"
    api_address = f"127.0.0.1:{servers.allocate_port()}"
    replacements = {
        "kafka:19092": kafka,
        "redis:6379": f"127.0.0.1:{redis.port}",
        **{f"{host}:9464": worker_address for host in ("0.0.0.0", "127.0.0.1")},
        **{f"{host}:8464": dashboard_address for host in ("0.0.0.0", "127.0.0.1")},
        **{f"{host}:8465": api_address for host in ("0.0.0.0", "127.0.0.1")},
        "/demo_feed.py": compose_services["feed"]["volumes"][0]["source"],
    }
    name_variables = stack.get_environment()
    del name_variables["STREAM_NB_KAFKA"], name_variables["STREAM_NB_REDIS"]
    dockerfile = (REPOSITORY_ROOT / "deploy/Dockerfile").read_text()
    image_entrypoint = json.loads(dockerfile.partition("\nENTRYPOINT ")[2].partition("\n")[0])
    path_variable = {"PATH": f"{Path(sys.executable).parent}:{build_environment()['PATH']}"}

    def replace_addresses(text):
        for container_value, local_value in replacements.items():
            text = text.replace(container_value, local_value)
        return text

    def start_service(name):
        service = compose_services[name]
        entrypoint = service.get("entrypoint") or image_entrypoint
        command = [*entrypoint, *map(replace_addresses, service["command"])]
        variables = {key: replace_addresses(value) for key, value in service["environment"].items()}
        env = build_environment(path_variable | name_variables | variables)
        return cleanup.enter_context(run_process_group(command, env))

    def is_healthy(name):
        _, *command = map(replace_addresses, compose_services[name]["healthcheck"]["test"])
        result = subprocess.run(command, env=build_environment(path_variable), capture_output=True)
        return result.returncode == 0

    assert not is_healthy("worker")
    worker_process = start_service("worker")
    start_service("dashboard")
    start_service("api")
    start_service("feed")
    wait_until(
        lambda: all(map(is_healthy, ("worker", "dashboard", "api"))),
        "the health checks",
        timeout=240,
    )
    wait_until(lambda: len(stack.read_class_counts()) == 7, "the feed's seven classes")
    assert stack.read_predictions(min_count=100)[-1]["model"] == stack.model
    for token, expected_status in [("other", 401), (API_TOKEN, 200)]:
        headers = {"Authorization": f"Bearer {token}"}
        status, _ = post_json(f"http://{api_address}", "/v1/predict", {"features": {}}, headers)
        assert status == expected_status
    assert not stack.read_topic(stack.dead_letter)
    assert stack.redis.config_get("appendonly") == {"appendonly": "yes"}
    worker_process.terminate()
    assert worker_process.wait(15) == 0
