"""Parses a model's small stored hashes: its metadata and its counters."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Self

import msgspec

from stream_nb.errors import UsageError
from stream_nb.quality.counters import Counters
from stream_nb.records.edits import EditState
from stream_nb.records.lookup_state import LookupState, parse_lookup_state
from stream_nb.records.segments import LogWatermarks, Segment
from stream_nb.settings import Settings
from stream_nb.store.changelog import ChangelogPosition, PartitionOffset, parse_cursors
from stream_nb.store.migrations import get_id_seed
from stream_nb.tokenizer.config import apply_tokenizer_config, parse_tokenizer_config


@dataclass
class ModelSnapshot:
    """A stored model's metadata as of one commit, without count entries and records."""

    format_version: int
    #: Random; it distinguishes this model from another with the same name.
    instance_id: str
    #: The seed with which ids are hashed.
    seed: int
    tokenizer_config: str
    position: ChangelogPosition
    watermarks: LogWatermarks
    weights: bytes | None
    class_counts: dict[str, int]
    #: By `topic:partition`.
    offsets: dict[str, PartitionOffset]
    cursors: dict[str, int]
    segments: list[Segment]
    table_names: list[str]
    lookup_state: LookupState | None
    edits: EditState

    @classmethod
    def parse(
        cls,
        meta: dict[str, str],
        class_counts: Mapping[str, str],
        offsets: Mapping[str, str],
        serialized_segments: Iterable[str | bytes],
        table_names: Iterable[str],
    ) -> Self:
        """Return the snapshot of the stored hashes, from Redis or from an export."""
        segments = [msgspec.json.decode(text, type=Segment) for text in serialized_segments]
        return cls(
            format_version=int(meta["format"]),
            instance_id=meta["instance"],
            seed=get_id_seed(meta),
            tokenizer_config=meta["recipe"],
            position=ChangelogPosition(meta["stamp"], int(meta["position"])),
            watermarks=msgspec.json.decode(meta["marks"], type=LogWatermarks),
            weights=meta["weights"].encode() if "weights" in meta else None,
            class_counts={name: int(count) for name, count in class_counts.items()},
            offsets={name: PartitionOffset.parse(text) for name, text in offsets.items()},
            cursors=parse_cursors(meta),
            segments=sorted(segments, key=lambda segment: segment.start),
            table_names=sorted(table_names),
            lookup_state=parse_lookup_state(meta.get("lookup")),
            edits=EditState.from_meta(meta),
        )

    def apply_to_settings(self, settings: Settings) -> Settings:
        """Return `settings` with the model's tokenizer config and edits."""
        return self.edits.apply_to_settings(apply_tokenizer_config(settings, self.tokenizer_config))

    def validate_tokenizer_config(self, provided: str) -> None:
        """Raise `UsageError` unless `provided` has the stored `--field` rules and embeddings.

        The versions may differ, since every process adopts the stored one. A rule that ignores a
        dropped field is optional.
        """
        configs = [parse_tokenizer_config(config) for config in (self.tokenizer_config, provided)]
        stored_rules, provided_rules = (
            [rule for rule in config.fields if rule not in self.edits.field_rules]
            for config in configs
        )
        if provided_rules != stored_rules or not configs[0].has_same_embeddings(configs[1]):
            raise UsageError(
                f"Tokenizer config mismatch: stored {self.tokenizer_config}, got {provided}. "
                "Pass the original --field options, and any --embed and --embedding-model, or use "
                "a different --model."
            )


def parse_counters(fields: Iterable[tuple[str | bytes, str | bytes]]) -> Counters:
    """Return the counters in the `fields` of the `tally` hash."""
    return Counters({tuple(msgspec.json.decode(name)): int(count) for name, count in fields})
