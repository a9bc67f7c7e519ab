"""Maps the old class names in a batch's served predictions and repairs, after `relabel`."""

from collections import defaultdict
from dataclasses import replace

from msgspec import structs

from stream_nb.learner.batch import ServedPrediction, TokenizedBatch
from stream_nb.records.edits import ClassAliases, rename_versions
from stream_nb.records.schema import RepairTarget


def rename_batch_classes(batch: TokenizedBatch, aliases: ClassAliases) -> TokenizedBatch:
    """Return `batch` with current names. Its labels are mapped later, by `RuleStateBuilder`."""
    return replace(
        batch,
        served={row: _merge_ranking(served, aliases) for row, served in batch.served.items()},
        repairs=[(repair, _rename_target(target, aliases)) for repair, target in batch.repairs],
    )


def _merge_ranking(served: ServedPrediction, aliases: ClassAliases) -> ServedPrediction:
    probabilities: dict[str, float] = defaultdict(float)
    for name, probability in served.ranking:
        probabilities[aliases.get(name, name)] += probability
    ranking = [(name, min(probability, 1.0)) for name, probability in probabilities.items()]
    return served._replace(ranking=ranking)


def _rename_target(target: RepairTarget, aliases: ClassAliases) -> RepairTarget:
    versions = rename_versions(target.reverted_versions, aliases)
    return structs.replace(target, reverted_versions=versions)
