"""`stream-nb run`."""

import logging

from stream_nb.cli import options
from stream_nb.cli.command import command
from stream_nb.cli.output import announce_compilation
from stream_nb.errors import UsageError
from stream_nb.settings import Settings


@command(
    options.KAFKA,
    options.REDIS,
    options.MODEL,
    options.LISTEN,
    options.TOPICS,
    options.REVIEW_RATE,
    options.START,
    options.DELIVERY,
    options.RECOVERY,
    options.FORMAT,
    options.MAPPING,
    options.LABELS_MAPPING,
    options.FIELD,
    options.EMBEDDING,
    options.CLASSES,
    options.ID_SCOPE,
    options.SCORING,
    options.EXPLAIN,
    options.WITH_EVENT,
    options.CONFIRM_AFTER,
    options.RETENTION,
    options.MESSAGE_LIMITS,
    options.MODEL_LIMITS,
)
def run(settings: Settings) -> None:
    """Start a worker: consume, learn, predict and publish.

    Workers with the same settings, on any host, share the partitions and the model. On SIGTERM or
    Ctrl-C a worker finishes its batch and exits with status 0.
    """
    settings.validate_topics()
    if settings.confirm_after and settings.confirm_after >= settings.remember:
        raise UsageError(
            "--confirm-after is not shorter than --remember, so every event would be evicted "
            "before it is confirmed. Raise --remember."
        )

    from stream_nb.tokenizer.sentence_model import pin_sentence_model
    from stream_nb.worker.main import run_worker

    settings = pin_sentence_model(settings)
    with announce_compilation(logging.getLogger(__name__).info):
        run_worker(settings)
