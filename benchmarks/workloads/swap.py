"""Recovery from concept drift: accuracy after the two largest classes swap labels."""

import random
from collections import Counter

import numpy as np

from benchmarks.report import ACCURACY_PAGE, Table, format_max_target
from benchmarks.workloads.delay import score_predictions

SWAP_INDEX = 20_000
#: Ranges of labels after the swap. The target applies to the last, centered on label 1,000.
INTERVALS = (slice(0, 250), slice(250, 750), slice(750, 1250))


def run_workload(options):
    titles = [
        f"Labels {interval.start + 1:,}\N{EN DASH}{interval.stop:,}" for interval in INTERVALS
    ]
    table = Table(["Stream", *titles, "No swap", "Gap", "Target"], page_path=ACCURACY_PAGE)
    row_count = SWAP_INDEX + INTERVALS[-1].stop
    is_example = np.ones(row_count, np.bool_)
    for stream in options.streams:
        rows = stream.rows[:row_count]
        is_resampled = len(rows) < row_count
        if is_resampled:
            rows = random.Random(0).choices(rows, k=row_count)
        is_correct = score_predictions(swap_largest_classes(rows), is_example)[SWAP_INDEX:]
        is_correct_without_swap = score_predictions(rows, is_example)[SWAP_INDEX:]
        accuracies = [100 * is_correct[interval].mean() for interval in INTERVALS]
        baseline = 100 * is_correct_without_swap[INTERVALS[-1]].mean()
        gap = round(baseline - accuracies[-1], 1)
        table.add_row(
            f"{stream.name}*" if is_resampled else stream.name,
            *(f"{value:.1f}" for value in (*accuracies, baseline, gap)),
            format_max_target(gap, 5, ""),
        )
    return table


def swap_largest_classes(rows):
    """Return `rows` with the two most frequent labels exchanged from SWAP_INDEX on."""
    (first_class, _), (second_class, _) = Counter(label for _, label in rows).most_common(2)
    new_labels = {first_class: second_class, second_class: first_class}
    return rows[:SWAP_INDEX] + [
        (features, new_labels.get(label, label)) for features, label in rows[SWAP_INDEX:]
    ]
