"""The stored state that relates the record logs to Kafka, for lookups of evicted records.

Offsets are the next ones to read, by `topic:partition`. A partition without one is at 0.
"""

from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple, Self

import msgspec
from msgspec import Struct
from msgspec.structs import replace

#: Offsets are sampled this many times per `--remember`, and per turnover of the label log.
_SAMPLES_PER_RETENTION = 16
_SAMPLES_PER_LABEL_LOG = 4
_MAX_UNERASED_KEYS = 10_000


class OffsetSample(Struct, frozen=True):
    """The model's offsets after the commit that wrote records at `written_at`."""

    written_at: float
    label_log_position: int
    offsets: dict[str, int]


class LookupWatermark(Struct, frozen=True):
    """Every label that waited below this position and these offsets has been looked up."""

    label_log_position: int = 0
    offsets: dict[str, int] = {}


class LookupOutcome(NamedTuple):
    """What a finished lookup adds to the state."""

    watermark: LookupWatermark | None = None
    unerased_keys: Sequence[int] = ()


class LookupState(Struct, frozen=True):
    """It is stored only by the commits that change it."""

    #: Where the model started, or where it was when it was migrated from format 1.
    initial_offsets: dict[str, int]
    #: The model may have learned from messages below `initial_offsets`, or from a deleted topic.
    has_unknown_history: bool
    #: Oldest first.
    samples: tuple[OffsetSample, ...]
    watermark: LookupWatermark = LookupWatermark()
    #: The keys of the latest ids whose evicted example `forget` could not unlearn.
    unerased_keys: tuple[int, ...] = ()
    #: Lookups ignore the messages below these offsets, because their repairs are unknown.
    min_offsets: dict[str, int] = {}

    @classmethod
    def create_unknown(cls, offsets: dict[str, int]) -> Self:
        """Return the state of a model of format 1 that has read up to `offsets`."""
        return cls(offsets, True, (OffsetSample(0.0, 0, {}),))

    def is_sample_due(
        self, label_log_position: int, max_log_bytes: int, now: float, max_age_seconds: float
    ) -> bool:
        latest = self.samples[-1]
        appended_bytes = label_log_position - latest.label_log_position
        return (
            appended_bytes >= max_log_bytes / _SAMPLES_PER_LABEL_LOG
            or now - latest.written_at >= max_age_seconds / _SAMPLES_PER_RETENTION
        )

    def add_sample(
        self, sample: OffsetSample, evicted_position: int, max_age_seconds: float
    ) -> Self:
        """Add `sample`, and drop those that neither `--remember` nor the label log still needs."""
        interval = max_age_seconds / _SAMPLES_PER_RETENTION
        samples = [*self.samples, sample]
        kept = samples[:1]
        for current, following in pairwise(samples[1:]):
            is_in_label_log = evicted_position <= current.label_log_position
            if current.written_at <= sample.written_at - max_age_seconds:
                kept = [current]
            elif is_in_label_log or following.written_at - kept[-1].written_at > interval:
                kept.append(current)
        return replace(self, samples=(*kept, sample))

    def add_outcome(self, outcome: LookupOutcome) -> Self:
        keys = tuple(dict.fromkeys([*self.unerased_keys, *outcome.unerased_keys]))
        return replace(
            self,
            watermark=outcome.watermark or self.watermark,
            unerased_keys=keys[-_MAX_UNERASED_KEYS:],
        )

    def reset_partitions(self, names: Collection[str]) -> Self:
        """Drop the offsets of partitions whose log was recreated or truncated."""

        def filter_offsets(offsets: dict[str, int]) -> dict[str, int]:
            return {name: offset for name, offset in offsets.items() if name not in names}

        return replace(
            self,
            initial_offsets=filter_offsets(self.initial_offsets),
            has_unknown_history=True,
            samples=tuple(
                replace(sample, offsets=filter_offsets(sample.offsets)) for sample in self.samples
            ),
            watermark=replace(self.watermark, offsets=filter_offsets(self.watermark.offsets)),
            min_offsets=filter_offsets(self.min_offsets),
        )

    def get_offsets_before(self, written_at: float) -> dict[str, int]:
        """Return offsets below which every message was read before `written_at`."""
        for sample in reversed(self.samples):
            if sample.written_at <= written_at:
                return sample.offsets
        return {} if self.has_unknown_history else self.initial_offsets

    def get_offsets_after(self, label_log_position: int) -> dict[str, int] | None:
        """Return offsets above which no message has written below `label_log_position`."""
        for sample in self.samples:
            if sample.label_log_position >= label_log_position:
                return sample.offsets
        return None

    def get_retained_offsets(self, low_offsets: Mapping[str, int]) -> dict[str, int] | None:
        """Return the earliest offsets after which Kafka has everything that the model has read."""
        for offsets in (self.initial_offsets, *(sample.offsets for sample in self.samples)):
            if all(offsets.get(name, 0) >= low for name, low in low_offsets.items()):
                return offsets
        return None


def parse_lookup_state(text: str | None) -> LookupState | None:
    """Parse the field `lookup` of the `meta` hash, which may be absent."""
    return None if text is None else msgspec.json.decode(text, type=LookupState)
