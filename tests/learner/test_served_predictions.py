"""An event may come with the answer that it has already been given."""

import json
from dataclasses import replace

from stream_nb.learner.batch import ServedPrediction
from stream_nb.learner.offline import OfflineLearner
from stream_nb.messages.encoder import PredictionEncoder
from stream_nb.messages.predictions import parse_prediction
from stream_nb.quality.prequential import PrequentialMetrics
from stream_nb.settings import Settings
from tests.learner.streams import decode_messages, make_event, make_example, make_label


def test_the_served_answer_is_published_and_scored_instead_of_the_models():
    offline = OfflineLearner(Settings())
    examples = [make_example("1", "x", "yes"), make_example("2", "y", "no")]
    list(offline.learn(*decode_messages(examples)))
    messages = [make_event("given", "x"), make_event("own", "x"), make_label("given", "yes")]
    served = ServedPrediction([("no", 0.75), ("retired", 0.25)], example_count=9)
    batch = replace(offline.tokenize_batch(*decode_messages(messages)), served={0: served})

    [update] = offline.learner.process(batch)

    class_names = offline.model.class_names
    given, own = PredictionEncoder(Settings()).encode(
        batch.decoded.ids.take(update.event_rows), update.scores, update.event_steps, class_names
    )
    assert parse_prediction(given, "default") == ("given", served)
    assert json.loads(own)["prediction"] == "yes"
    assert PrequentialMetrics().evaluate(update, class_names).counters["scored", "yes", "no"] == 1
