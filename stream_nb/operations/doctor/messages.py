"""Decode sampled messages as a worker would, and check the settings against the results."""

from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import msgspec

from stream_nb.learner.admission import is_allowed_class, make_rejection_error
from stream_nb.learner.batch import DecodedBatch, RowKind
from stream_nb.messages.batch import MessageBatch
from stream_nb.messages.decoder import Decoder
from stream_nb.messages.diagnostics import (
    diagnose_base64_decimals,
    diagnose_field_names,
)
from stream_nb.operations.doctor.ids import IdReuseDetector
from stream_nb.operations.doctor.results import CheckStatus, ResultCollector
from stream_nb.settings import Settings
from stream_nb.tokenizer.token_types import TokenType, format_token
from stream_nb.tokenizer.tokenizer import Tokenizer

_MIN_REPORTED_ROWS = 3
_MAX_VALUE_BYTES = 300
_MAX_TOKENS_PER_FIELD = 12
_MAX_REPORTED_KEYS = 12
_MAX_KEY_LENGTH = 40
#: From this fraction of dead letters on, the status is `problem` rather than `warning`.
_FAILING_DEAD_LETTER_FRACTION = 0.9
#: The name of each RowKind in the report.
_KIND_NAMES = ["event", "example", "label", "retraction", "skipped", "dead letter"]
_HINTS_BY_REASON = {
    "no-features": "Select the features with --features-at; . is the whole value.",
    "bad-features": "Set --features-at to the path of an object; . is the whole value.",
    "no-id": "Select the id with --id-at, or the features with --features-at.",
    "bad-id": "Set --id-at to the path of a string or a number.",
    "no-label": "Select the label with --labels-label-at.",
    "bad-label": "Set --label-at to the path of a string, a number or a boolean.",
    "not-an-object": "If each value is an array of messages, pass --split .",
    "not-json": "Check --input and --format; --format text reads plain lines.",
    "unknown-class": "Add the class to --classes, or fix the producer.",
}
_DEFAULT_HINT = "Fix the producer or the option; docs/messages.md lists each reason."


@dataclass
class SampledRow:
    """How a worker would decode one message, or one item of a split message."""

    #: `topic:partition:offset`.
    place: str
    value: str | None
    kind: str
    #: None if the message has no id, in which case a worker would use `place`.
    id: str | None
    label: str | None
    #: The first few tokens of each field.
    tokens: dict[str, list[str]]
    reason: str | None
    detail: str | None


@dataclass
class TopicSample:
    topic: str
    kinds: Counter[str] = field(default_factory=Counter)
    reasons: Counter[str] = field(default_factory=Counter)
    events_with_id: int = 0
    #: The newest row of each kind and reason, plus other new rows up to `_MIN_REPORTED_ROWS`.
    rows: list[SampledRow] = field(default_factory=list)


class _RowReference(NamedTuple):
    kind_name: str
    #: The dead-letter reason code, or "" for a valid row.
    reason: str
    messages: MessageBatch
    decoded: DecodedBatch
    row: int


class MessageChecker:
    """Call `decode_sample` for each input topic, then `check_samples` with the results."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._decoder = Decoder(settings)
        self._tokenizer = Tokenizer(settings)
        self._reuse_detector = IdReuseDetector()
        #: By topic and reason code, the top-level JSON keys of a rejected message.
        self._rejected_keys: dict[tuple[str, str], list[str]] = {}
        #: The features of every sampled event and example.
        self._features: list[bytes] = []

    def decode_sample(self, topic: str, batches: list[MessageBatch]) -> TopicSample:
        """Decode the messages that were sampled from `topic`, and summarize them."""
        sample = TopicSample(topic)
        references: list[_RowReference] = []
        for messages in filter(len, batches):
            decoded = self._validate_rows(self._decoder.decode(messages, generate_ids=False))
            for row, kind in enumerate(decoded.kinds.tolist()):
                reason = decoded.errors[row].reason if kind == RowKind.INVALID else ""
                references.append(_RowReference(_KIND_NAMES[kind], reason, messages, decoded, row))
                if kind in (RowKind.EVENT, RowKind.EXAMPLE):
                    self._features.append(decoded.features[row])
                if kind == RowKind.EVENT and decoded.ids[row]:
                    sample.events_with_id += 1
        sample.kinds.update(reference.kind_name for reference in references)
        sample.reasons.update(reference.reason for reference in references if reference.reason)
        sample.rows = list(map(self._describe_row, _select_reported_rows(references)))
        return sample

    def check_samples(
        self, samples: list[TopicSample], token_counts: dict[str, int], collector: ResultCollector
    ) -> None:
        """Add the results for `samples`. `token_counts` is by field of the stored model."""
        for sample in samples:
            self._check_topic(sample, collector)
        if warning := diagnose_base64_decimals(self._features, self._settings):
            collector.add_result("decimals", "warning", f"{warning[0].upper()}{warning[1:]}.")
        field_names = self._tokenizer.tokenize(self._features).field_names
        if warning := diagnose_field_names(
            field_names, token_counts, self._settings.tokenizer_version
        ):
            collector.add_result("field names", "warning", warning)
        if warning := _diagnose_labels(samples):
            collector.add_result("labels", "warning", warning)
        if self._settings.id_scope == "entity" and (
            warning := self._reuse_detector.diagnose_reuse()
        ):
            collector.add_result("ids", "warning", warning)

    def _validate_rows(self, decoded: DecodedBatch) -> DecodedBatch:
        """Return `decoded` with the rejections of the tokenizer and of `--classes`."""
        tokens = self._tokenizer.tokenize(decoded.features)
        self._reuse_detector.add_rows(decoded, tokens.digests)
        errors = dict(tokens.errors)
        for row, label in enumerate(decoded.labels):
            if label is not None and not is_allowed_class(self._settings, label):
                errors.setdefault(row, make_rejection_error(self._settings, label))
        kinds = decoded.kinds.copy()
        kinds[list(errors)] = RowKind.INVALID
        return replace(decoded, kinds=kinds, errors=errors | decoded.errors)

    def _describe_row(self, reference: _RowReference) -> SampledRow:
        kind_name, _, messages, decoded, row = reference
        index = decoded.message_indexes[row]
        topic = messages.get_topic(index)
        value = messages.values[index]
        error = decoded.errors.get(row)
        if error is not None:
            self._record_rejected_keys(topic, error.reason, value or b"")
        return SampledRow(
            place=f"{topic}:{messages.partitions[index]}:{messages.offsets[index]}",
            value=None if value is None else _truncate_value(value),
            kind=kind_name,
            id=decoded.ids[row] or None,
            label=decoded.labels[row],
            tokens={} if error else self._format_tokens(decoded.features[row]),
            reason=error.reason if error else None,
            detail=error.detail if error else None,
        )

    def _format_tokens(self, features: bytes) -> dict[str, list[str]]:
        """Return the first few distinct values, words and number ranges of each field."""
        tokens_by_field: dict[str, list[str]] = defaultdict(list)
        for token in self._tokenizer.list_tokens(features):
            if token.token_type in (TokenType.VALUE, TokenType.WORD, TokenType.MIDDLE):
                tokens_by_field[token.field].append(format_token(token.token_type, token.text))
        return {
            field_name: list(dict.fromkeys(tokens))[:_MAX_TOKENS_PER_FIELD]
            for field_name, tokens in tokens_by_field.items()
        }

    def _record_rejected_keys(self, topic: str, reason: str, value: bytes) -> None:
        with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            keys = list(msgspec.json.decode(value, type=dict[str, Any]))[:_MAX_REPORTED_KEYS]
            self._rejected_keys[topic, reason] = [key[:_MAX_KEY_LENGTH] for key in keys]

    def _check_topic(self, sample: TopicSample, collector: ResultCollector) -> None:
        check = f"messages of {sample.topic}"
        row_count = sample.kinds.total()
        if not row_count:
            detail = "The topic has no messages to sample. Send some, and run doctor again."
            collector.add_result(check, "warning", detail)
        elif sample.kinds["skipped"] == row_count:
            detail = (
                f"All of the last {row_count} would be skipped. "
                "Check --where, --labels-where and --features-at."
            )
            collector.add_result(check, "warning", detail)
        elif not sample.reasons:
            kinds = ", ".join(f"{kind}: {count}" for kind, count in sample.kinds.most_common())
            collector.add_result(check, "ok", f"All of the last {row_count} are valid ({kinds}).")

        unskipped_count = row_count - sample.kinds["skipped"]
        is_failing = sample.reasons.total() >= _FAILING_DEAD_LETTER_FRACTION * unskipped_count
        status: CheckStatus = "problem" if is_failing else "warning"
        for reason, count in sample.reasons.most_common():
            cause = next(row.detail for row in sample.rows if row.reason == reason)
            sentences = [
                f"{count} of the last {row_count} would be dead letters ({reason}): {cause}.",
                _HINTS_BY_REASON.get(reason, _DEFAULT_HINT),
            ]
            keys = self._rejected_keys.get((sample.topic, reason))
            if keys and reason in _HINTS_BY_REASON:
                sentences.append(f"The value's fields are: {', '.join(keys)}.")
            collector.add_result(check, status, " ".join(sentences))


def _select_reported_rows(references: list[_RowReference]) -> list[_RowReference]:
    """Return the rows for `TopicSample.rows`, in their original order."""
    newest_indexes = {
        (reference.kind_name, reference.reason): index for index, reference in enumerate(references)
    }
    selected = set(newest_indexes.values())
    remaining = [index for index in reversed(range(len(references))) if index not in selected]
    selected.update(remaining[: max(0, _MIN_REPORTED_ROWS - len(selected))])
    return [references[index] for index in sorted(selected)]


def _diagnose_labels(samples: list[TopicSample]) -> str | None:
    """Return a warning if the sampled messages would not train the model."""
    kinds = sum((sample.kinds for sample in samples), Counter[str]())
    if kinds["event"] and not (kinds["example"] or kinds["label"]):
        return (
            "None of the sampled messages has a label, so the model would learn nothing. If some "
            "should have one, select it with --label-at, or pass the labels' topic with --labels."
        )
    if kinds["label"] and kinds["event"] and not any(sample.events_with_id for sample in samples):
        return (
            "The events have no id, so a label can refer to one only by the topic:partition:offset "
            "in its prediction. If the events do have ids, select them with --id-at."
        )
    if kinds["label"] and not (kinds["event"] or kinds["example"]):
        return (
            "The sampled messages have labels but no features, so each would wait for an event. "
            "If they contain their own features, select them with --features-at."
        )
    return None


def _truncate_value(value: bytes) -> str:
    text = value[:_MAX_VALUE_BYTES].decode(errors="backslashreplace")
    return f"{text}..." if len(value) > _MAX_VALUE_BYTES else text
