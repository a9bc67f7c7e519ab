"""Compile the kernels, or load them from numba's cache, before a partition has to wait for them.

`python -m stream_nb.worker.warm` fills that cache, for a container image.
"""

from contextlib import suppress
from dataclasses import replace
from tempfile import NamedTemporaryFile

from stream_nb.kafka.warm import warm_up_kafka
from stream_nb.learner.batch import DecodedBatch, Restoration, RowKind
from stream_nb.learner.offline import OfflineLearner
from stream_nb.messages.batch import MessageBatch
from stream_nb.messages.decoder import Decoder
from stream_nb.messages.encoder import PredictionEncoder
from stream_nb.messages.predictions import find_prediction_ids
from stream_nb.model.model import Model
from stream_nb.native.columns import BytesColumn, NullableBytesColumn
from stream_nb.quality.prequential import PrequentialMetrics
from stream_nb.records.schema import Repair, RepairTarget
from stream_nb.settings import Settings
from stream_nb.tokenizer.tokenizer import Tokenizer

_EVENT_COUNT = 1000  # enough to make the record index grow


def warm_up(settings: Settings) -> None:
    warm_up_kafka()
    _warm_up_layouts()
    if settings.schema_registry:
        _warm_up_avro()
    if settings.format == "text":
        Decoder(settings).decode(MessageBatch.from_values([b"warm up"]))
    if settings.confirm_after:
        _warm_up_confirmations()
    # The sample exceeds these limits, so the kernels that enforce them are compiled too.
    settings = Settings(explain=settings.explain, max_tokens=4, max_message_tokens=20)
    values = [
        '{"features": {"n": 1.5, "text": "warm up, ça va"}, "label": "a", "id": "1"}'.encode(),
        b'{"id": "1", "label": "b"}',
        *[b'{"features": {"n": 2}}'] * _EVENT_COUNT,
    ]
    decoded = Decoder(settings).decode(MessageBatch.from_values(values, "warm"))
    offline = OfflineLearner(settings)
    for update in offline.learn(decoded):
        class_names = offline.model.class_names
        ids = decoded.ids.take(update.event_rows)
        PredictionEncoder(settings).encode(ids, update.scores, update.event_steps, class_names)
        PrequentialMetrics().evaluate(update, class_names)
        Model(settings).apply_delta(offline.model.build_delta())
        offline.learner.restore_window([], [])
    with offline.model.dry_run():  # a refit enters one
        pass
    # Stored records and repairs have their own kernels.
    repairs = [(Repair(True, [], {}), RepairTarget("1"))]
    list(offline.learn(DecodedBatch.from_ids(["1"], RowKind.RETRACTION), repairs=repairs))
    _warm_up_lookups(offline)


def _warm_up_lookups(offline: OfflineLearner) -> None:
    find_prediction_ids(NullableBytesColumn.from_items([b""]))
    repairs = [(Repair(True, [], {}), RepairTarget("1"))]
    rows = offline.tokenize_batch(DecodedBatch.from_ids(["1"], RowKind.RETRACTION), None, repairs)
    list(offline.learner.process(replace(rows, restorations={0: Restoration(None)})))


def _warm_up_confirmations() -> None:
    offline = OfflineLearner(Settings())
    rows = offline.tokenize_batch(DecodedBatch.from_ids([], RowKind.LABEL))
    list(offline.learn_batch(replace(rows, is_confirmation=True)))


def _warm_up_layouts() -> None:
    """Run the decoder's kernels that the default layout does not always need."""
    messages = MessageBatch.from_values([b'{"id": 1,\n"n": 1}'], keys=[b"k"])
    Decoder(Settings(features_at=".", id_at=("id", "@key"))).decode(messages)


def _warm_up_avro() -> None:
    with suppress(ImportError):  # the extra is optional
        from stream_nb.messages.avro import AvroConverter

        converter = AvroConverter('"long"', references={}, max_size=1)
        converter.convert_payloads(BytesColumn.from_items([b"\0"]), errors={})


def _warm_up_files() -> None:
    from stream_nb.files.reader import read_file

    with NamedTemporaryFile(buffering=0) as file:
        file.write(b"n,label\n1,a\n")
        list(read_file(file.name, Settings()))


def _warm_up_explanations() -> None:
    tokenizer = Tokenizer(Settings())
    tokenizer.list_tokens(b'{"n": 1}')
    Model(Settings()).explain(tokenizer.tokenize([b'{"n": 1}']), 0)


if __name__ == "__main__":
    warm_up(Settings())
    _warm_up_confirmations()
    _warm_up_explanations()
    _warm_up_avro()
    _warm_up_files()
