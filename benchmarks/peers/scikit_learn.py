"""scikit-learn's MultinomialNB on hashed mini-batches."""

from itertools import repeat

import numpy as np
import sklearn
from sklearn.feature_extraction import FeatureHasher
from sklearn.naive_bayes import MultinomialNB

from benchmarks.peers.consumer import parse_config, run_mini_batch_loop, tokenize_fields


def tokenize_text_to_bytes(features):
    # The hasher needs bytes, and one encode() per text is cheaper than one per word.
    return features["text"].encode().lower().split()


def main(config):
    sklearn.set_config(assume_finite=True, skip_parameter_validation=True)
    # With input_type="string", the hasher would build the same pairs more slowly.
    hasher = FeatureHasher(2**14, input_type="pair", alternate_sign=False)
    model = MultinomialNB()
    tokenize = tokenize_text_to_bytes if config.is_text else tokenize_fields
    class_indexes = {name: index for index, name in enumerate(config.class_names)}
    all_classes = np.arange(len(class_indexes))
    unit_counts = repeat(1)

    def vectorize_rows(rows):
        return hasher.transform(zip(tokenize(row.features), unit_counts) for row in rows)  # noqa: B905

    def learn_examples(examples):
        labels = np.array([class_indexes[example.label] for example in examples])
        model.partial_fit(vectorize_rows(examples), labels, all_classes)

    def predict_events(events):
        scores = model.predict_joint_log_proba(vectorize_rows(events))
        # Only the top class's probability is needed, which is cheaper than predict_proba.
        confidences = 1 / np.exp(scores - scores.max(axis=1, keepdims=True)).sum(axis=1)
        predicted_classes = map(config.class_names.__getitem__, scores.argmax(axis=1).tolist())
        return predicted_classes, confidences.tolist()

    run_mini_batch_loop(config, learn_examples, predict_events)


if __name__ == "__main__":
    main(parse_config())
