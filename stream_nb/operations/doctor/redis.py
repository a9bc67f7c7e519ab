"""Check that Redis can store the model, and that the stored model matches the settings."""

from contextlib import closing
from dataclasses import dataclass

from stream_nb.operations.doctor.results import CheckStatus, ResultCollector
from stream_nb.settings import Settings
from stream_nb.store.client import ModelSnapshot, ModelStore

_RESULTS_BY_PERSISTENCE_MODE: dict[str, tuple[CheckStatus, str]] = {
    "append-only": ("ok", "Redis writes an append-only file."),
    "snapshots": (
        "ok",
        "Redis saves snapshots. After a crash, workers replay the later messages from Kafka.",
    ),
    "none": (
        "warning",
        "Redis persistence is disabled, so a restart loses the model, and --rebuild recovers only "
        "what Kafka still retains. Set appendonly yes.",
    ),
    "unknown": (
        "warning",
        "Redis reports no append-only file, and does not report whether it saves snapshots. "
        "Check that one of the two is enabled.",
    ),
}


@dataclass
class StoredModelSummary:
    #: None if there is no model yet.
    snapshot: ModelSnapshot | None
    #: The number of tokens of each field.
    token_counts: dict[str, int]


def check_redis(
    settings: Settings, tokenizer_config: str, collector: ResultCollector
) -> StoredModelSummary | None:
    """Run the Redis checks. Return None if the stored model is unreadable or incompatible."""
    with collector.capture_errors("Redis"), closing(ModelStore(settings)) as store:
        server_info = store.get_server_info()
        with collector.capture_errors("Redis"):
            store.check_writable()
            version = server_info.get("valkey_version") or server_info.get(
                "redis_version", "unknown"
            )
            detail = f"Redis accepts writes at {settings.redis}. Version: {version}."
            collector.add_result("Redis", "ok", detail)
        with collector.capture_errors("eviction"):
            store.validate_eviction_policy()
            collector.add_result("eviction", *_assess_eviction_policy(server_info, settings))
        persistence_mode = store.get_persistence_mode()
        collector.add_result("persistence", *_RESULTS_BY_PERSISTENCE_MODE[persistence_mode])
        with collector.capture_errors("model"):
            snapshot = _check_model(settings, store, tokenizer_config, collector)
            return StoredModelSummary(snapshot, store.read_token_counts())
    return None


def _assess_eviction_policy(
    server_info: dict[str, object], settings: Settings
) -> tuple[CheckStatus, str]:
    policy = server_info.get("maxmemory_policy")
    max_memory = server_info.get("maxmemory")
    if policy is None:
        return "warning", "Redis does not report its maxmemory-policy. Check that it is noeviction."
    if str(policy).startswith("allkeys"):
        return "warning", (
            f"With maxmemory-policy {policy}, workers will exit once maxmemory is set. "
            "Set maxmemory-policy to noeviction."
        )
    if isinstance(max_memory, int) and 0 < max_memory <= settings.remember_size:
        return "warning", (
            f"maxmemory is {max_memory / 2**20:,.0f} MiB, and the record store alone may grow to "
            f"{settings.remember_size / 2**20:,.0f} MiB. Workers block while Redis is full. "
            "Raise maxmemory, or lower --remember-size."
        )
    return "ok", f"With maxmemory-policy {policy}, no count can be evicted."


def _check_model(
    settings: Settings, store: ModelStore, tokenizer_config: str, collector: ResultCollector
) -> ModelSnapshot | None:
    snapshot = store.read_snapshot()
    if snapshot is None:
        detail = f"There is no model '{settings.model}' yet. A worker will create it."
    else:
        snapshot.validate_tokenizer_config(tokenizer_config)
        class_counts = snapshot.class_counts
        detail = (
            f"'{settings.model}' is in format {snapshot.format_version}, "
            "and matches these settings. "
            f"Examples: {sum(class_counts.values()):,}. Classes: {len(class_counts):,}."
        )
    collector.add_result("model", "ok", detail)
    return snapshot
