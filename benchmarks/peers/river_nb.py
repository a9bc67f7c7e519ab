"""River's MultinomialNB, one message at a time.

With --thorough it also does two things that stream-nb always does: it scores each label against
a prediction, and it retains events so that a label can arrive later, by id.
"""

import sys

from river.naive_bayes import MultinomialNB

from benchmarks.peers.consumer import (
    Prediction,
    parse_config,
    run_poll_loop,
    tokenize_fields,
    tokenize_text,
)


def main(config, should_track_labels):
    model = MultinomialNB()
    tokenize = tokenize_text if config.is_text else tokenize_fields
    unlabeled_events = {}
    correct_count = 0

    def predict_class(token_counts):
        probabilities = model.predict_proba_one(token_counts)
        predicted_class = max(probabilities, key=probabilities.get, default=None)
        return predicted_class, probabilities.get(predicted_class)

    def process_row(row):
        nonlocal correct_count
        if row.features is None:
            token_counts, predicted_class = unlabeled_events.pop(row.id)
        else:
            token_counts = dict.fromkeys(tokenize(row.features), 1)
            if should_track_labels or not row.label:
                predicted_class, confidence = predict_class(token_counts)
            else:
                predicted_class = None
        if row.label:
            correct_count += predicted_class == row.label
            model.learn_one(token_counts, row.label)
            return None
        if should_track_labels:
            unlabeled_events[row.id] = (token_counts, predicted_class)
        return Prediction(row.id, predicted_class, confidence)

    run_poll_loop(config, lambda rows: map(process_row, rows))


if __name__ == "__main__":
    main(parse_config(), should_track_labels="--thorough" in sys.argv)
