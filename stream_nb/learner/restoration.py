"""Input that was decided elsewhere: served predictions, and records rebuilt from Kafka."""

from collections import defaultdict

import numpy as np

from stream_nb.learner.batch import Outcome, RowKind, TokenizedBatch
from stream_nb.learner.record_table import RecordTable, find_hash_slot, mark_changed
from stream_nb.learner.rule_state import FetchedRecords
from stream_nb.learner.update import RowResults
from stream_nb.model.model import Model
from stream_nb.model.scores import Scores
from stream_nb.model.steps import NONE, Action, Steps
from stream_nb.native.arrays import Int64Array, UInt64Array
from stream_nb.native.columns import BytesColumn
from stream_nb.native.jit import kernel
from stream_nb.records.index import get_version_key
from stream_nb.records.schema import Record

#: Stands for any features in the key of a rebuilt record that `forget` is about to delete.
_REBUILT_DIGEST = 0x3333_3333_3333_3333


def apply_served_predictions(
    batch: TokenizedBatch, model: Model, steps: Steps, step_rows: Int64Array, scores: Scores
) -> None:
    """Replace the scores of the events in `batch.served` with the answers that they got."""
    predict_steps = np.flatnonzero(steps["action"] == Action.PREDICT)
    rank_count = scores.classes.shape[1]
    for step, row in zip(predict_steps.tolist(), step_rows[predict_steps].tolist(), strict=True):
        if (served := batch.served.get(row)) is not None:
            ranking = sorted(served.ranking, key=lambda item: -item[1])[:rank_count]
            padding = rank_count - len(ranking)
            classes = [model.register_class(name) for name, _ in ranking]
            scores.classes[step] = classes + [NONE] * padding
            scores.probabilities[step] = [value for _, value in ranking] + [0.0] * padding
            prediction = scores.predictions[step]
            prediction["predicted_class"] = NONE
            prediction["confidence"] = 0
            if served.ranking:
                class_name, prediction["confidence"] = served.ranking[0]
                prediction["predicted_class"] = model.register_class(class_name)
            prediction["abstention"] = served.abstention
            prediction["example_count"] = served.example_count
            prediction["novelty"] = served.novelty


def restore_records(
    batch: TokenizedBatch,
    results: RowResults,
    rows: Int64Array,
    version_keys: UInt64Array,
    fetched: FetchedRecords,
) -> FetchedRecords:
    """Return `fetched` plus the rebuilt records of `rows`, each under its row's version key.

    The store may have changed since the lookup, so its records take precedence. An event whose
    label no longer waits is skipped.
    """
    records_by_id: dict[str, list[Record]] = defaultdict(list)
    for record in fetched.records:
        records_by_id[record.id].append(record)
    used_keys = set(fetched.keys.tolist())
    restored: dict[int, Record] = {}
    for row, version_key in zip(rows.tolist(), version_keys.tolist(), strict=True):
        if (restoration := batch.restorations.get(row)) is None:
            continue
        stored_records = records_by_id[batch.decoded.ids[row]]
        has_example = any(record.has_labeled_features for record in stored_records)
        key = version_key
        if batch.repairs:
            key = int(results.keys[row])
            key = get_version_key(key, _REBUILT_DIGEST) if key in used_keys else key
        elif (restoration.is_uncertain and not has_example) or not any(
            record.awaits_event
            and restoration.waiting_version in (record.current_version, *record.label_history)
            for record in stored_records
        ):
            results.kinds[row] = RowKind.SKIPPED
            results.outcomes[row] = Outcome.SKIPPED
            continue
        if restoration.record is not None and not has_example and key not in used_keys:
            restored[key] = restoration.record
    features = BytesColumn.from_items([record.features for record in restored.values()])
    return FetchedRecords(
        [*fetched.records, *restored.values()],
        np.concatenate([fetched.keys, np.fromiter(restored, np.uint64)]),
        BytesColumn.concatenate([fetched.features, features]),
    )


@kernel
def mark_restored(table: RecordTable, keys: UInt64Array) -> None:
    """Have the rebuilt records under `keys` stored, even if no row changes them."""
    for key in keys:
        mark_changed(table, find_hash_slot(table, key))
