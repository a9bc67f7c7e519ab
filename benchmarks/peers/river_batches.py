"""River's MultinomialNB through its mini-batch methods, on sparse pandas frames."""

import pandas as pd
from river.feature_extraction import BagOfWords
from river.naive_bayes import MultinomialNB

from benchmarks.peers.consumer import (
    parse_config,
    run_mini_batch_loop,
    tokenize_fields,
    tokenize_text,
)


def main(config):
    vectorizer = BagOfWords(lowercase=False, strip_accents=False, tokenizer=str.split)
    model = MultinomialNB()
    tokenize = tokenize_text if config.is_text else tokenize_fields

    def vectorize_rows(rows):
        documents = pd.Series([" ".join(tokenize(row.features)) for row in rows])
        return vectorizer.transform_many(documents)

    def learn_examples(examples):
        labels = pd.Series([example.label for example in examples])
        model.learn_many(vectorize_rows(examples), labels)

    def predict_events(events):
        frame = model.predict_proba_many(vectorize_rows(events))
        probabilities = frame.to_numpy()
        predicted_classes = frame.columns[probabilities.argmax(axis=1)].tolist()
        return predicted_classes, probabilities.max(axis=1).tolist()

    run_mini_batch_loop(config, learn_examples, predict_events)


if __name__ == "__main__":
    main(parse_config())
