"""`evaluate` and the estimator against River's MultinomialNB, in CPU microseconds per row."""

import gzip
import json
import time
from itertools import batched
from statistics import median
from typing import NamedTuple

import pandas as pd
from river.feature_extraction import BagOfWords
from river.naive_bayes import MultinomialNB

from benchmarks.peers.learners import count_tokens, evaluate_river
from benchmarks.report import Table, format_median_and_range, format_min_target
from benchmarks.streams import Stream, write_temporary_file
from benchmarks.workloads.accuracy import evaluate_file
from stream_nb import NaiveBayes

#: River predicts slowly, so predictions are timed on a sample of this many rows.
SAMPLE_SIZE = 1000
BATCH_SIZE = 5000


class CostComparison(NamedTuple):
    operation: str
    stream_nb_costs: list[float]
    river_costs: list[float]
    min_speedup: float


def run_workload(options):
    table = Table(["Stream", "Operation", "stream-nb, µs/row", "River, µs/row", "Ratio", "Target"])
    for stream in options.streams:
        for compare_costs in (compare_evaluation_costs, compare_estimator_costs):
            for comparison in compare_costs(stream, options.repeats):
                ratio = median(comparison.river_costs) / median(comparison.stream_nb_costs)
                table.add_row(
                    stream.name,
                    comparison.operation,
                    format_median_and_range(comparison.stream_nb_costs, ",.1f"),
                    format_median_and_range(comparison.river_costs, ",.1f"),
                    f"{ratio:.1f}x",
                    format_min_target(ratio, comparison.min_speedup),
                )
    return table


def measure_costs(operation, row_count, repeats):
    """Return the CPU microseconds per row of each of `repeats` calls of `operation`."""
    costs = []
    for _ in range(repeats):
        start_time = time.process_time()
        operation()
        costs.append((time.process_time() - start_time) / row_count * 1e6)
    return costs


def compare_evaluation_costs(stream, repeats):
    def evaluate_sample_with_river():
        with gzip.open(sample_path) as lines:
            rows = [(example["features"], example["label"]) for example in map(json.loads, lines)]
        evaluate_river(MultinomialNB, count_tokens, rows)

    sample = Stream(stream.name, stream.rows[: 3 * SAMPLE_SIZE])
    with write_temporary_file(stream) as path, write_temporary_file(sample) as sample_path:
        evaluate_file(sample_path)  # loads the kernels
        yield CostComparison(
            "`evaluate`",
            measure_costs(lambda: evaluate_file(path), len(stream.rows), repeats),
            measure_costs(evaluate_sample_with_river, len(sample.rows), repeats),
            min_speedup=20,
        )


def compare_estimator_costs(stream, repeats):
    rows = stream.rows
    sample = rows[:SAMPLE_SIZE]
    batches = [
        (
            pd.DataFrame([features for features, _ in batch]),
            pd.Series([label for _, label in batch]),
        )
        for batch in batched(rows, BATCH_SIZE, strict=False)
    ]
    vectorizer = BagOfWords(lowercase=False, strip_accents=False, tokenizer=str.split)

    def vectorize_frame(frame):
        documents = [" ".join(count_tokens(features)) for features in frame.to_dict("records")]
        return vectorizer.transform_many(pd.Series(documents))

    def learn_rows(model, preprocess):
        for features, label in rows:
            model.learn_one(preprocess(features), label)
        model.predict_one(preprocess(features))  # flushes the examples that stream-nb buffers
        return model

    def predict_sample(model, preprocess):
        for features, _ in sample:
            model.predict_one(preprocess(features))

    def predict_and_learn_sample(model, preprocess):
        for raw_features, label in sample:
            features = preprocess(raw_features)
            model.predict_one(features)
            model.learn_one(features, label)

    def predict_and_learn_batches(model, preprocess):
        for batch_index, (raw_frame, labels) in enumerate(batches):
            frame = preprocess(raw_frame)
            if batch_index > 0:
                model.predict_many(frame)
            model.learn_many(frame, labels)

    def measure_both(operation, row_count, model_factories, river_preprocess=count_tokens):
        """Return the costs of `operation` for stream-nb, which takes raw input, and for River."""
        get_model, get_river_model = model_factories
        return (
            measure_costs(lambda: operation(get_model(), lambda raw: raw), row_count, repeats),
            measure_costs(
                lambda: operation(get_river_model(), river_preprocess), row_count, repeats
            ),
        )

    trained_model = learn_rows(NaiveBayes(), dict)
    trained_river_model = learn_rows(MultinomialNB(), count_tokens)
    trained = (lambda: trained_model, lambda: trained_river_model)
    untrained = (NaiveBayes, MultinomialNB)
    yield CostComparison("`learn_one`", *measure_both(learn_rows, len(rows), untrained), 1)
    yield CostComparison("`predict_one`", *measure_both(predict_sample, len(sample), trained), 1)
    row_costs, river_row_costs = measure_both(predict_and_learn_sample, len(sample), trained)
    yield CostComparison("Alternating", row_costs, river_row_costs, 1)
    batch_costs, river_batch_costs = measure_both(
        predict_and_learn_batches, len(rows), untrained, vectorize_frame
    )
    yield CostComparison("Batch vs. row", batch_costs, river_row_costs, 20)
    yield CostComparison("Batch vs. batch", batch_costs, river_batch_costs, 20)
