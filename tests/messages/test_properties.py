"""Property tests: arbitrary messages are decoded independently, and dead letters have no effect."""

import json

from hypothesis import given, settings
from hypothesis import strategies as st

from stream_nb.learner.batch import Outcome, RowKind
from stream_nb.learner.offline import OfflineLearner
from stream_nb.messages.dead_letters import REASON_CODES
from stream_nb.messages.decoder import Decoder
from stream_nb.settings import Settings
from stream_nb.tokenizer.tokenizer import Tokenizer
from tests.messages.decoding import describe_rows, make_messages


def serialize_json(value, ensure_ascii, indent):
    text = json.dumps(value, ensure_ascii=ensure_ascii, indent=indent)
    return text.replace("Infinity", "1e999").encode(errors="surrogatepass")


def corrupt_bytes(data, position, deleted_size, inserted_bytes):
    offset = position % len(data)
    return data[:offset] + inserted_bytes + data[offset + deleted_size :]


KEYS = st.sampled_from(["id", "label", "features", "retract", "labeller", "a", "b", "a.b", "a.id"])
STRINGS = st.text(st.characters(exclude_categories=()), max_size=8)  # includes lone surrogates
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | STRINGS
JSON_VALUES = st.recursive(
    SCALARS,
    lambda children: (
        st.lists(children, max_size=3) | st.dictionaries(KEYS | STRINGS, children, max_size=4)
    ),
    max_leaves=8,
)
DEFAULT_LAYOUT_OBJECTS = st.fixed_dictionaries(
    {"features": st.dictionaries(KEYS | STRINGS, JSON_VALUES, max_size=3)},
    optional={
        "id": st.integers(0, 2) | SCALARS,
        "label": st.sampled_from("xyz") | JSON_VALUES,
        "a": JSON_VALUES,
    },
)
SERIALIZED_VALUES = st.builds(
    serialize_json,
    DEFAULT_LAYOUT_OBJECTS | st.dictionaries(KEYS, JSON_VALUES) | JSON_VALUES,
    st.booleans(),
    st.sampled_from([None, 1]),
)
CORRUPT_VALUES = st.builds(
    corrupt_bytes, SERIALIZED_VALUES, st.integers(0, 200), st.integers(0, 3), st.binary(max_size=2)
)
VALUE_LISTS = st.lists(
    SERIALIZED_VALUES | CORRUPT_VALUES | st.binary(max_size=20) | st.none(), max_size=6
)
LAYOUTS = [
    {},
    {"features_at": "."},
    {"features_at": "a", "id_at": ("a.id", "id"), "label_at": "a.b", "where": "b!={label}"},
    {"split": "a", "features_at": "."},
    {"labels": "events"},
]
DECODERS = [Decoder(Settings(**layout)) for layout in LAYOUTS]
LOW_LIMITS = Settings(max_nesting=2, max_message_tokens=6, max_name_size=8, max_classes=3)


def reject_constant(constant):
    raise AssertionError(f"{constant} is not JSON")


@given(VALUE_LISTS)
def test_a_message_is_decoded_independently_of_its_batch_in_every_layout(values):
    for decoder in DECODERS:
        batch = decoder.decode(make_messages(values), generate_ids=False)
        rows_by_message = [
            describe_rows(decoder.decode(make_messages([value]), generate_ids=False))
            for value in values
        ]
        assert describe_rows(batch) == [row for rows in rows_by_message for row in rows]
        assert batch.message_indexes.tolist() == [
            index for index, rows in enumerate(rows_by_message) for _ in rows
        ]
        assert all(rows_by_message)
        assert set(batch.errors) == {
            row for row, kind in enumerate(batch.kinds) if kind == RowKind.INVALID
        }


@given(VALUE_LISTS)
def test_decoded_features_are_always_valid_tokenizer_input(values):
    tokenizer = Tokenizer(LOW_LIMITS)
    for decoder in DECODERS:
        batch = decoder.decode(make_messages(values))
        for features in map(bytes, batch.features):
            assert b"\n" not in features
            parsed_features = json.loads(features.decode(), parse_constant=reject_constant)
            assert isinstance(parsed_features, dict)
            json.dumps(parsed_features, ensure_ascii=False).encode()  # fails on a lone surrogate
        tokens = tokenizer.tokenize(batch.features)
        assert len(tokens) == len(batch)
        assert not any(tokens.estimated_token_counts[row] for row in tokens.errors)
        errors = [*batch.errors.values(), *tokens.errors.values()]
        assert {error.reason for error in errors} <= set(REASON_CODES)


def train_model(values):
    """Return each message's outcome, and the resulting class counts and count tables."""
    learner = OfflineLearner(LOW_LIMITS)
    for update in learner.learn(Decoder(LOW_LIMITS).decode(make_messages(values))):
        outcomes = update.results.outcomes.tolist()
    tables = {}
    for table in learner.model.dump_tables():
        lines = table.entries.split(b"\n")
        tables[table.name] = dict(zip(lines[::2], lines[1::2], strict=False))
    return outcomes, learner.model.get_class_counts(), tables


@settings(max_examples=60)
@given(VALUE_LISTS)
def test_dead_letters_do_not_change_the_model(values):
    values = [{"id": "first", "features": {"a": "x"}, "label": "x"}, *values]
    outcomes, class_counts, tables = train_model(values)
    assert len(outcomes) == len(values)
    assert tables
    valid_values = [
        None if outcome == Outcome.DEAD_LETTERED else value
        for value, outcome in zip(values, outcomes, strict=True)
    ]
    _, expected_class_counts, expected_tables = train_model(valid_values)
    assert (class_counts, tables) == (expected_class_counts, expected_tables)
