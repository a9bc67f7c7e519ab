"""Prequential (test-then-train) evaluation of a file, with the worker's learner."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np
from msgspec import Struct

from stream_nb.errors import UsageError
from stream_nb.files.reader import FileBatch, ProgressCallback, format_row_errors
from stream_nb.learner.batch import DecodedBatch, Outcome, RowFlag, RowKind
from stream_nb.learner.offline import OfflineLearner
from stream_nb.model.model import Model
from stream_nb.model.scores import ANSWERED, Scores
from stream_nb.model.steps import NONE, Action, Steps
from stream_nb.native.arrays import Array, Int32Array, StructArray
from stream_nb.operations.evaluate.delay import LabelDelayQueue
from stream_nb.operations.evaluate.fields import (
    FieldReport,
    build_field_reports,
    find_increasing_fields,
)
from stream_nb.operations.evaluate.metrics import (
    ClassScore,
    ConfusionCount,
    CoveragePoint,
    LearningCurvePoint,
    ScoredPredictions,
    compute_calibration_error,
    compute_class_scores,
    compute_coverage,
    compute_learning_curve,
    compute_log_loss,
    count_confusions,
)
from stream_nb.operations.evaluate.policy import PolicyReport, build_policy_report
from stream_nb.quality.counters import BASELINES
from stream_nb.quality.prequential import count_baseline_correct
from stream_nb.settings import Settings
from stream_nb.tokenizer.tokenizer import TokenizedRows, Tokenizer

_MAX_ROW_ERRORS = 5
#: Without --delay, a second evaluation delays the labels of a bounded prefix of the file.
_MAX_LATE_ROWS = 50_000
_MAX_LATE_FEATURE_BYTES = 2**25
_DEFAULT_DELAY = 500
#: The predictions before the first label are errors, so a short file gets a shorter delay.
_MIN_ROWS_PER_DELAYED_ROW = 50

#: What an event's prediction had, and the learner does not return for its late label.
_EVENT_DETAILS_DTYPE = np.dtype(
    [("true_class_probability", "f8"), ("most_probable_class", "i4"), ("is_answered", "?")]
)
_NO_EVENT_DETAILS = (np.nan, NONE, True)


class LateLabelReport(Struct):
    """The result that `--delay` with `delay` gives on the first `examples` of the file."""

    delay: int
    examples: int
    accuracy: float
    calibration_error: float


class EvaluationReport(Struct):
    #: The number of scored labels.
    examples: int
    accuracy: float
    macro_f1: float
    log_loss: float | None
    calibration_error: float
    baselines: dict[str, float]
    classes: dict[str, ClassScore]
    confusions: list[ConfusionCount]
    coverage: list[CoveragePoint]
    learning_curve: list[LearningCurvePoint]
    fields: dict[str, FieldReport]
    #: None without --cost, --min-confidence and --max-novelty.
    policy: PolicyReport | None
    delay: int
    #: None with --delay, and for a very short file.
    late_labels: LateLabelReport | None
    #: The number of rows that were not scored, by the outcome that a worker would count.
    unscored: dict[str, int]
    #: The first few invalid rows, as "line N: cause".
    bad_rows: list[str]


def evaluate_stream(
    file_batches: Iterable[FileBatch],
    settings: Settings,
    delay: int = 0,
    on_progress: ProgressCallback = lambda _row_count, _fraction_read: None,
) -> EvaluationReport:
    """Predict each example, and learn its label after `delay` more examples have been predicted.

    Raise UsageError if no label can be scored.
    """
    evaluator = _Evaluator(settings)
    delay_queue = LabelDelayQueue(delay, reuses_ids=settings.id_scope == "event")
    row_count = 0
    increasing_fields: set[str] = set()
    prefix_batches: list[FileBatch] = []
    prefix_bytes = 0
    tokenizer = Tokenizer(settings)
    for file_batch in file_batches:
        # Once, although the first rows are also evaluated with late labels.
        features = tokenizer.append_embeddings(file_batch.decoded.features)
        decoded = replace(file_batch.decoded, features=features)
        if delay:
            evaluator.count_excluded_rows(decoded, file_batch.line_numbers)
            evaluator.process_batch(*delay_queue.delay_labels(decoded, file_batch.line_numbers))
        else:
            if row_count < _MAX_LATE_ROWS and prefix_bytes < _MAX_LATE_FEATURE_BYTES:
                prefix_batches.append(replace(file_batch, decoded=decoded))
                _, starts, ends = decoded.features.spans
                prefix_bytes += int((ends - starts).sum())
            decoded = evaluator.process_batch(decoded, file_batch.line_numbers)
        if not row_count:
            increasing_fields = find_increasing_fields(decoded)
        row_count += len(decoded)
        on_progress(row_count, file_batch.fraction_read)
    evaluator.process_batch(*delay_queue.drain())

    predictions = evaluator.collect_predictions()
    class_names = evaluator.model.class_names
    example_count = len(predictions.true_classes)
    class_scores = compute_class_scores(predictions, class_names)
    baseline_correct_counts = count_baseline_correct(
        predictions.true_classes, np.zeros(len(class_names), np.int64), NONE, delay
    )
    return EvaluationReport(
        examples=example_count,
        accuracy=float(predictions.is_correct.mean()),
        macro_f1=sum(score.f1 for score in class_scores.values()) / len(class_scores),
        log_loss=compute_log_loss(predictions, delay),
        calibration_error=compute_calibration_error(predictions),
        baselines={
            baseline: correct_count / example_count
            for baseline, correct_count in zip(BASELINES, baseline_correct_counts, strict=True)
        },
        classes=class_scores,
        confusions=count_confusions(predictions, class_names),
        coverage=compute_coverage(predictions, settings.min_confidence),
        learning_curve=compute_learning_curve(predictions),
        fields=build_field_reports(evaluator.model, increasing_fields),
        policy=build_policy_report(predictions, class_names, settings),
        delay=delay,
        late_labels=_evaluate_late_labels(prefix_batches, settings),
        unscored=dict(+evaluator.unscored_counts),
        bad_rows=evaluator.row_errors,
    )


def _evaluate_late_labels(
    file_batches: list[FileBatch], settings: Settings
) -> LateLabelReport | None:
    """Evaluate the first _MAX_LATE_ROWS rows with the default delay, if there are enough."""
    row_count = min(sum(len(batch.decoded) for batch in file_batches), _MAX_LATE_ROWS)
    delay = min(_DEFAULT_DELAY, row_count // _MIN_ROWS_PER_DELAYED_ROW)
    if not delay:
        return None
    evaluator = _Evaluator(settings)
    delay_queue = LabelDelayQueue(delay, reuses_ids=settings.id_scope == "event")
    for batch in file_batches:
        line_numbers = batch.line_numbers[:row_count]
        row_count -= len(line_numbers)
        evaluator.process_batch(*delay_queue.delay_labels(batch.decoded, line_numbers))
    evaluator.process_batch(*delay_queue.drain())
    if not evaluator.has_predictions:
        return None
    predictions = evaluator.collect_predictions()
    return LateLabelReport(
        delay,
        examples=len(predictions.true_classes),
        accuracy=float(predictions.is_correct.mean()),
        calibration_error=compute_calibration_error(predictions),
    )


class _LookaheadModel(Model):
    """A model that also returns the probability of an event's delayed label, for the log loss.

    The delayed label does not affect the prediction.
    """

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._true_classes: Int32Array | None = None

    def set_true_labels(self, true_labels: list[str | None]) -> Int32Array:
        """Set the label of each row of the next batch, and return their class indexes."""
        register_class = self.register_class
        self._true_classes = np.array(
            [register_class(label) if label else NONE for label in true_labels], np.int32
        )
        return self._true_classes

    def run(
        self,
        tokens: TokenizedRows,
        steps: Steps,
        on_kernel_start: Callable[[], object] | None = None,
    ) -> Scores:
        if self._true_classes is not None:
            is_prediction = steps["action"] == Action.PREDICT
            steps["class_index"][is_prediction] = self._true_classes[steps["row"][is_prediction]]
        return super().run(tokens, steps, on_kernel_start)


class _Evaluator:
    """Trains an in-memory model, and collects the prediction that each label is scored against."""

    def __init__(self, settings: Settings) -> None:
        # The reports apply confidence thresholds afterward.
        settings = replace(settings, min_confidence=0.0, class_min_confidences=(), top=1, explain=0)
        self.model = _LookaheadModel(settings)
        self.unscored_counts: Counter[str] = Counter()
        self.row_errors: list[str] = []
        self._learner = OfflineLearner(settings, self.model)
        self._prediction_batches: list[ScoredPredictions] = []
        #: By event id, a row of _EVENT_DETAILS_DTYPE.
        self._pending_events: dict[str, tuple[float, int, bool]] = {}

    @property
    def has_predictions(self) -> bool:
        return any(len(batch.true_classes) for batch in self._prediction_batches)

    def process_batch(
        self,
        decoded: DecodedBatch,
        line_numbers: list[int],
        true_labels: list[str | None] | None = None,
    ) -> DecodedBatch:
        """Score and learn `decoded`, and return a copy in which the rejected rows are invalid.

        `true_labels` has the label of each row, including those that are still delayed.
        """
        if not len(decoded):
            return decoded
        lookahead_classes = None if true_labels is None else self.model.set_true_labels(true_labels)
        details = np.full(len(decoded), np.array(_NO_EVENT_DETAILS, _EVENT_DETAILS_DTYPE))
        for update in self._learner.learn(decoded):
            [run] = update.runs
            is_predicted = run.steps["action"] <= Action.LEARN
            most_probable_classes = run.scores.classes[is_predicted, 0]
            details["most_probable_class"][run.step_rows[is_predicted]] = most_probable_classes
            is_labeled = is_predicted & (run.steps["class_index"] != NONE)
            probabilities = run.scores.true_class_probabilities[is_labeled]
            details["true_class_probability"][run.step_rows[is_labeled]] = probabilities
        results = update.results  # all the updates of a batch share one RowResults
        validated = replace(decoded, kinds=results.kinds, errors=results.errors)

        details["is_answered"] = results.abstentions == ANSWERED
        is_scored = results.true_classes != NONE
        self._join_late_labels(validated, details, results.flags)
        self._prediction_batches.append(
            ScoredPredictions(
                true_classes=results.true_classes[is_scored],
                predicted_classes=results.predicted_classes[is_scored],
                most_probable_classes=details["most_probable_class"][is_scored],
                confidences=results.confidences[is_scored],
                true_class_probabilities=details["true_class_probability"][is_scored],
                is_answered=details["is_answered"][is_scored],
            )
        )

        self._count_invalid_rows(validated, line_numbers)
        is_unscored = ~is_scored & (validated.kinds != RowKind.INVALID)
        if lookahead_classes is not None:
            # A delayed example is an event row and a label row. Only the label row is counted.
            is_unscored &= (validated.kinds != RowKind.EVENT) | (lookahead_classes == NONE)
        for outcome, count in enumerate(np.bincount(results.outcomes[is_unscored]).tolist()):
            self.unscored_counts[Outcome(outcome).name.lower()] += count
        return validated

    def count_excluded_rows(self, decoded: DecodedBatch, line_numbers: list[int]) -> None:
        """Count the invalid and skipped rows of `decoded`, which LabelDelayQueue drops."""
        self._count_invalid_rows(decoded, line_numbers)
        self.unscored_counts["skipped"] += int((decoded.kinds == RowKind.SKIPPED).sum())

    def collect_predictions(self) -> ScoredPredictions:
        """Return all scored predictions in order. Raise UsageError if there are none."""
        if self.has_predictions:
            columns = zip(*self._prediction_batches, strict=True)
            return ScoredPredictions(*map(np.concatenate, columns))
        if self.row_errors:
            raise UsageError(f"No labeled row is valid. Fix {self.row_errors[0]}")
        raise UsageError(
            "No row has both features and a label, so there is nothing to score. "
            "Select them with --label-at and --features-at."
        )

    def _join_late_labels(self, decoded: DecodedBatch, details: StructArray, flags: Array) -> None:
        """Copy each event's `details` to the row that scores its prediction, in place."""
        is_event = decoded.kinds == RowKind.EVENT
        scores_served = flags & RowFlag.SCORED_SERVED.value != 0
        rows = np.flatnonzero(is_event | scores_served)
        pending_events = self._pending_events
        joined_details = []
        for event_id, is_event_row, row_details in zip(
            decoded.ids.take(rows), is_event[rows].tolist(), details[rows].tolist(), strict=True
        ):
            if is_event_row:
                pending_events[event_id] = row_details
            else:
                joined_details.append(pending_events.pop(event_id, _NO_EVENT_DETAILS))
        details[scores_served & ~is_event] = np.array(joined_details, _EVENT_DETAILS_DTYPE)

    def _count_invalid_rows(self, decoded: DecodedBatch, line_numbers: list[int]) -> None:
        self.unscored_counts["dead_lettered"] += len(decoded.errors)
        max_count = _MAX_ROW_ERRORS - len(self.row_errors)
        self.row_errors += format_row_errors(decoded, line_numbers, max_count)
