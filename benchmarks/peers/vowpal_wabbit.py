"""Vowpal Wabbit, one-against-all. It publishes no confidence, which would slow it down."""

from vowpalwabbit import Workspace

from benchmarks.peers.consumer import (
    Prediction,
    parse_config,
    run_poll_loop,
    tokenize_fields,
    tokenize_text,
)


def main(config):
    model = Workspace(oaa=len(config.class_names), quiet=True)
    tokenize = tokenize_text if config.is_text else tokenize_fields
    class_numbers = {name: number for number, name in enumerate(config.class_names, 1)}

    def process_row(row):
        # ":" and "|" are delimiters in Vowpal Wabbit's text format.
        line = " ".join(tokenize(row.features)).replace(":", ";").replace("|", "/")
        if row.label:
            model.learn(f"{class_numbers[row.label]} | {line}")
            return None
        return Prediction(row.id, config.class_names[model.predict(f"| {line}") - 1], None)

    run_poll_loop(config, lambda rows: map(process_row, rows))


if __name__ == "__main__":
    main(parse_config())
