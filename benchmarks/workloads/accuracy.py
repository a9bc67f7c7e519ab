"""Prequential accuracy against River, and Vowpal Wabbit at its defaults and tuned."""

from statistics import mean
from typing import NamedTuple

from benchmarks.peers.learners import evaluate_river, evaluate_vowpal_wabbit, get_river_models
from benchmarks.report import ACCURACY_PAGE, Table, format_max_target, format_min_target
from benchmarks.streams import write_temporary_file
from stream_nb.files.reader import read_file
from stream_nb.operations.evaluate.evaluation import evaluate_stream
from stream_nb.settings import Settings


class AccuracyResult(NamedTuple):
    """Accuracies in percent, and stream-nb's lead over the best peer in points."""

    river: float
    vowpal_wabbit: float
    tuned_vowpal_wabbit: float
    stream_nb: float
    lead: float
    calibration_error: float

    def format_columns(self):
        *accuracies, lead, calibration_error = self
        formatted_accuracies = (f"{accuracy:.1f}" for accuracy in accuracies)
        return *formatted_accuracies, f"{lead:+.1f}", f"{calibration_error:.3f}"


def evaluate_file(path, delay=0):
    return evaluate_stream(read_file(path, Settings()), Settings(), delay)


def run_workload(options):
    learners = ["River's best", "River", "Vowpal Wabbit", "Tuned", "stream-nb"]
    columns = ["Stream", "Examples", "Classes", *learners, "Lead", "Calibration error"]
    table = Table(columns, page_path=ACCURACY_PAGE)
    results = []
    for stream in options.streams:
        with write_temporary_file(stream) as path:
            report = evaluate_file(path)
        river_accuracies = {
            name: 100 * evaluate_river(create_model, preprocess, stream.rows)
            for name, (create_model, preprocess) in get_river_models(stream).items()
        }
        best_model = max(river_accuracies, key=river_accuracies.get)
        vowpal_wabbit = [100 * accuracy for accuracy in evaluate_vowpal_wabbit(stream).values()]
        peer_accuracies = (river_accuracies[best_model], vowpal_wabbit[0], max(vowpal_wabbit))
        accuracy = 100 * report.accuracy
        lead = accuracy - max(peer_accuracies)
        results.append(AccuracyResult(*peer_accuracies, accuracy, lead, report.calibration_error))
        sizes = (f"{report.examples:,}", len(report.classes))
        table.add_row(stream.name, *sizes, best_model, *results[-1].format_columns())
    means = AccuracyResult(*map(mean, zip(*results, strict=True)))
    table.add_row("**Mean**", "", "", "", *means.format_columns())
    min_lead = min(result.lead for result in results)
    table.footer = (
        f"Minimum lead: {min_lead:+.2f} ({format_min_target(min_lead, -0.5, ' points')}). "
        f"Mean calibration error: {means.calibration_error:.3f} "
        f"({format_max_target(means.calibration_error, 0.02, '')})."
    )
    return table
