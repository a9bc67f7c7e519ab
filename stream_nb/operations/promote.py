"""`promote`: swap the output topics of two models. kafka/promotions.py has the protocol."""

import logging
import time
from contextlib import closing
from dataclasses import dataclass, replace

from stream_nb.errors import FatalError, RetriableError, UsageError
from stream_nb.kafka.admin import ClusterClient
from stream_nb.kafka.permissions import TopicUse, describe_denial
from stream_nb.kafka.promotions import (
    PROMOTIONS_TOPIC,
    Decision,
    ModelIdentity,
    Participant,
    Promotion,
    PromotionLog,
    Proposal,
)
from stream_nb.kafka.scanner import TopicScanner
from stream_nb.operations.progress import get_input_offsets
from stream_nb.operations.repairs import RepairState, fetch_validated_progress
from stream_nb.settings import Settings
from stream_nb.store.changelog import generate_id
from stream_nb.store.client import ModelStore
from stream_nb.store.registration import read_registration
from stream_nb.worker.erasures import ErasureCopier

logger = logging.getLogger(__name__)

#: Seconds to wait for workers that make no progress.
_PROGRESS_TIMEOUT = 60
_POLL_INTERVAL = 0.25


@dataclass
class PromotedModel:
    model: str
    #: The output topic before the promotion, and after it.
    before: str
    after: str
    lag: int
    workers: int | None


@dataclass
class PromoteReport:
    champion: PromotedModel
    challenger: PromotedModel
    #: Once decided: each input partition's first offset that the challenger answers.
    offsets: dict[str, int] | None
    #: `applied` means that both models have reached `offsets`. With `no-worker` and `timed-out`,
    #: the promotion is in force, and one model has yet to reach them.
    state: RepairState


class _Model:
    """What Redis and the promotions log say about one of the two models."""

    def __init__(self, settings: Settings, log: PromotionLog) -> None:
        with closing(ModelStore(settings)) as store:
            instance_id = store.require_snapshot().instance_id
            registration = read_registration(store, instance_id)
            self.progress = fetch_validated_progress(settings, store)
        if registration is None:
            raise FatalError(
                f"The topics of the model '{settings.model}' are unknown, because no worker of "
                "this release has run it. Start one with `stream-nb run`."
            )
        if not registration.can_read_promotions:
            use = TopicUse(PROMOTIONS_TOPIC, "READ", f"the workers of '{settings.model}'")
            raise FatalError(f"{describe_denial(use)} Then restart them.")
        self.settings = replace(
            settings,
            input=registration.input,
            labels=registration.labels,
            where=registration.where,
            split=registration.split,
        )
        identity = ModelIdentity(settings.model, instance_id)
        promotions = log.get_promotions(identity)
        self.last_promotion = promotions[-1] if promotions else None
        output = registration.output
        if effective_promotions := log.get_effective_promotions(identity, output):
            _, output = effective_promotions[-1].proposal.get_outputs(settings.model)
        self.participant = Participant(
            identity, output, promotions[-1].proposal.id if promotions else None
        )

    def count_unread_offsets(self, decision: Decision) -> int:
        with closing(ModelStore(self.settings)) as store:
            offsets = get_input_offsets(self.settings, store.require_snapshot())
        return sum(max(0, end - offsets.get(name, 0)) for name, end in decision.offsets.items())

    def build_report(self, proposal: Proposal) -> PromotedModel:
        before, after = proposal.get_outputs(self.settings.model)
        lag = sum(self.progress.lags.values())
        return PromotedModel(self.settings.model, before, after, lag, self.progress.worker_count)


class PromotePlan:
    """A preview of a promotion. Nothing changes until `apply`, which may safely be repeated."""

    def __init__(self, settings: Settings, challenger_name: str) -> None:
        if challenger_name == settings.model:
            raise UsageError(
                f"'{challenger_name}' is also --model. Name the model to replace there."
            )
        self._settings = settings
        with closing(TopicScanner(settings)) as scanner:
            log = _read_log(settings, scanner)
        self._champion = _Model(settings, log)
        self._challenger = _Model(replace(settings, model=challenger_name), log)
        promotion = self._find_same_promotion()
        self._proposal = promotion.proposal if promotion else self._build_proposal()
        decision = promotion.decision if promotion else None
        is_complete = decision is not None and not any(
            model.count_unread_offsets(decision) for model in (self._champion, self._challenger)
        )
        self.report = PromoteReport(
            self._champion.build_report(self._proposal),
            self._challenger.build_report(self._proposal),
            decision.offsets if decision else None,
            "nothing-to-do" if is_complete else "previewed",
        )

    def apply(self) -> None:
        """Promote, wait until both models reach the offsets, and update `report`."""
        with closing(TopicScanner(self._settings)) as scanner:
            try:
                # The challenger's workers may lack the permissions to do this themselves.
                ErasureCopier(self._challenger.settings, scanner).copy_erasures()
            except RetriableError as error:
                logger.warning("Ids that other models erased may remain in this one. %s", error)
            log = _read_log(self._settings, scanner)
            for model in (self._champion, self._challenger):
                for promotion in log.get_promotions(model.participant.model):
                    log.resolve_decision(promotion)
            if (new_promotion := log.propose(self._proposal)) is None:
                raise FatalError(
                    "Another promotion of one of these models came first, so this one changed "
                    "nothing. Run the command again to see the current outputs."
                )
            decision = log.resolve_decision(new_promotion)
        self.report.offsets = decision.offsets
        self.report.state = self._wait_until_reached(decision)

    def _find_same_promotion(self) -> Promotion | None:
        """Return this promotion if it was made before. Repeating the swap would revert it."""
        promotion = self._champion.last_promotion
        if (
            promotion is not None
            and promotion is self._challenger.last_promotion
            and promotion.proposal.champion.model == self._champion.participant.model
            and promotion.proposal.champion.output == self._challenger.participant.output
        ):
            return promotion
        return None

    def _build_proposal(self) -> Proposal:
        champion = self._champion.settings
        challenger = self._challenger.settings
        for option, champion_value, challenger_value in (
            ("--input", sorted(champion.input), sorted(challenger.input)),
            ("--where", champion.where, challenger.where),
            ("--split", champion.split, challenger.split),
        ):
            if champion_value != challenger_value:
                raise UsageError(
                    f"The models would not answer the same events: {option} is {champion_value} "
                    f"for '{champion.model}' and {challenger_value} for '{challenger.model}'. "
                    "Restart one with the other's value."
                )
        if (output := self._champion.participant.output) == self._challenger.participant.output:
            raise UsageError(
                f"Both models already publish to '{output}'. "
                f"Restart '{challenger.model}' with an --output of its own."
            )
        if missing_topics := set(champion.input) - set(ClusterClient(champion).topic_names):
            raise FatalError(
                f"Kafka does not show the input topics {sorted(missing_topics)}. "
                "Check --kafka, and grant DESCRIBE on them."
            )
        return Proposal(
            generate_id(), self._champion.participant, self._challenger.participant, champion.input
        )

    def _wait_until_reached(self, decision: Decision) -> RepairState:
        clusters = {
            model: ClusterClient(model.settings) for model in (self._champion, self._challenger)
        }
        last_counts = None
        deadline = 0.0
        while True:
            counts = {model: model.count_unread_offsets(decision) for model in clusters}
            lagging_models = [model for model, count in counts.items() if count]
            if not lagging_models:
                return "applied"
            if counts != last_counts:
                last_counts = counts
                deadline = time.monotonic() + _PROGRESS_TIMEOUT
            if time.monotonic() > deadline:
                return "timed-out"
            if all(clusters[model].get_member_topics() == [] for model in lagging_models):
                return "no-worker"
            time.sleep(_POLL_INTERVAL)


def _read_log(settings: Settings, scanner: TopicScanner) -> PromotionLog:
    log = PromotionLog(settings, scanner)
    log.refresh()
    if log.is_denied:
        raise FatalError(describe_denial(TopicUse(PROMOTIONS_TOPIC, "READ", "promote")))
    return log
