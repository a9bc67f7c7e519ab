"""The options that several commands share, each declared once. A command lists those it uses."""

from functools import partial

from stream_nb.cli import param_types
from stream_nb.cli.command import Option, SettingOption
from stream_nb.settings import DEFAULT_EMBEDDING_MODEL

_make_server_option = partial(SettingOption, section="Servers")
_make_stream_option = partial(SettingOption, section="Topics")
_make_topic_option = partial(_make_stream_option, type=param_types.parse_topic, metavar="TOPIC")
_make_message_option = partial(
    SettingOption, section="Reading messages", type=param_types.parse_nonempty, metavar="PATH"
)
_make_prediction_option = partial(SettingOption, section="Predicting")
_make_limit_option = partial(
    SettingOption, section="Limits", type=param_types.make_integer_parser(1), metavar="N"
)
_make_size_option = partial(
    _make_limit_option, type=param_types.parse_size, units=param_types.SIZE_UNITS, metavar="SIZE"
)

JSON = Option(["--json", "as_json"], is_flag=True, help="Print one JSON object.")

MODEL = _make_server_option(
    "--model",
    type=param_types.parse_model_name,
    metavar="NAME",
    help="Names the Redis keys, metrics and consumer group.",
)
REDIS = _make_server_option(
    "--redis",
    type=param_types.make_url_parser("redis://localhost:6379/0"),
    metavar="URL",
    help="Model storage; also TLS, Sentinel or Cluster.",
)
KAFKA = (
    _make_server_option(
        "--kafka",
        type=param_types.parse_nonempty,
        metavar="HOST:PORT,...",
        help="Bootstrap servers.",
    ),
    Option(
        ["-X", "--librdkafka"],
        section="Servers",
        type=param_types.parse_key_value,
        multiple=True,
        metavar="KEY=VALUE",
        help="librdkafka property; consumer.KEY or producer.KEY for one client. Repeatable.",
    ),
    _make_server_option(
        "--oauth-callback",
        type=param_types.parse_nonempty,
        metavar="MODULE:FUNCTION",
        help="Source of OAUTHBEARER tokens.",
    ),
)
LISTEN = _make_server_option(
    "--listen",
    type=param_types.parse_address,
    metavar="HOST:PORT",
    help="Address for /metrics, /livez and /readyz.",
)

INPUT = _make_topic_option(
    "--input", multiple=True, is_comma_separated=True, help="Events and labels. Repeatable."
)
LABELS = _make_topic_option("--labels", help="Read only for ids and labels.")
OUTPUT = _make_topic_option("--output", help="Receives predictions.")
DEAD_LETTER = _make_topic_option("--dead-letter", help="Receives rejected messages.")
REVIEW = _make_topic_option("--review", help="Receives the events most worth labeling.")
TOPICS = (INPUT, LABELS, OUTPUT, DEAD_LETTER, REVIEW)

REVIEW_RATE = _make_stream_option(
    "--review-rate",
    type=param_types.make_float_parser(0),
    metavar="RATE",
    help="Maximum review events per second, per worker.",
)
START = _make_stream_option(
    "--start",
    type=param_types.make_choice("earliest", "latest"),
    help="A new model's initial offsets. Either way, it first learns the rows from send.",
)
DELIVERY = _make_stream_option(
    "--delivery",
    type=param_types.make_choice("exactly-once", "at-least-once"),
    help="at-least-once needs no transactions, but outputs may repeat. Counts stay exact.",
)
RECOVERY = (
    _make_stream_option(
        "--rebuild",
        is_flag=True,
        help="If Redis lost the model, retrain from the earliest retained message.",
    ),
    _make_stream_option(
        "--accept-gap", is_flag=True, help="Continue although Kafka deleted unread messages."
    ),
)

FORMAT = (
    _make_message_option(
        "--format",
        type=param_types.make_choice("json", "avro", "protobuf", "text"),
        metavar=None,
        help="Value format.",
    ),
    _make_message_option(
        "--schema-registry",
        type=param_types.make_url_parser("https://user:password@registry:8081"),
        metavar="URL",
        help="Required for Avro and Protobuf.",
    ),
)
MAPPING = (
    _make_message_option(
        "--id-at",
        multiple=True,
        help="The id: a dotted path, @key, @header.NAME or column. Repeat for composite ids.",
    ),
    _make_message_option("--label-at", help="The label."),
    _make_message_option("--features-at", help="The features; . is the whole value."),
    _make_message_option("--where", metavar="FILTER", help="Skip messages that do not match."),
    _make_message_option("--split", help="Read each array item as a message."),
)
LABELS_MAPPING = (
    _make_message_option("--labels-id-at", multiple=True, help="--id-at for --labels."),
    _make_message_option("--labels-label-at", help="--label-at for --labels."),
    _make_message_option("--labels-where", metavar="FILTER", help="--where for --labels."),
)
FIELD = _make_message_option(
    "--field",
    "fields",
    type=param_types.parse_field_rule,
    multiple=True,
    metavar="NAME:KIND",
    help="KIND is category, number, text, vector or ignore; NAME may be a glob. Repeatable.",
)
EMBEDDING = (
    _make_message_option(
        "--embed",
        multiple=True,
        metavar="FIELD",
        help="Also classify by the meaning of this text. Repeatable.",
    ),
    _make_message_option(
        "--embedding-model",
        metavar="NAME_OR_DIRECTORY",
        help=f"ONNX sentence model for --embed; by default {DEFAULT_EMBEDDING_MODEL}.",
    ),
)
CLASSES = _make_message_option(
    "--classes",
    multiple=True,
    is_comma_separated=True,
    metavar="A,B,...",
    help="Reject all other labels.",
)

ID_SCOPE = _make_message_option(
    "--id-scope",
    type=param_types.make_choice("entity", "event"),
    metavar=None,
    help="entity: an id has one label. event: ids are reused, and other features are a new event.",
)

SCORER = _make_prediction_option(
    "--scorer",
    type=param_types.make_choice("adaptive", "textbook"),
    help="Converts counts to probabilities. Switching needs no retraining.",
)
ALPHA = _make_prediction_option(
    "--alpha",
    type=param_types.make_float_parser(0),
    metavar="NUMBER",
    help="The textbook scorer's smoothing.",
)
MIN_CONFIDENCE = _make_prediction_option(
    "--min-confidence",
    type=param_types.parse_min_confidence,
    multiple=True,
    metavar="[CLASS=]FRACTION",
    help="Abstain below this probability, for all classes or one. Repeatable.",
)
MAX_NOVELTY = _make_prediction_option(
    "--max-novelty",
    type=param_types.make_float_parser(0, 1),
    metavar="FRACTION",
    help="Abstain above this novelty.",
)
COST = _make_prediction_option(
    "--cost",
    "costs",
    type=param_types.parse_cost,
    multiple=True,
    metavar="CLASS=NUMBER",
    help="Relative cost of missing a class; otherwise 1. Repeatable.",
)
DECISION = (MIN_CONFIDENCE, MAX_NOVELTY, COST)
TOP = _make_prediction_option(
    "--top",
    type=param_types.make_integer_parser(1),
    metavar="N",
    help="Class probabilities per prediction.",
)
EXPLAIN = _make_prediction_option(
    "--explain",
    type=param_types.make_integer_parser(0),
    metavar="N",
    help="Include the N strongest tokens as evidence.",
)
WITH_EVENT = _make_prediction_option(
    "--with-event", is_flag=True, help="Include the input in each prediction."
)
SCORING = (SCORER, ALPHA, *DECISION, TOP)

CONFIRM_AFTER = _make_prediction_option(
    "--confirm-after",
    type=param_types.parse_duration,
    metavar="DURATION",
    help="Learn a prediction as correct if it gets no label in this time.",
)

RETENTION = (
    _make_limit_option(
        "--remember",
        type=param_types.parse_duration,
        units=param_types.DURATION_UNITS,
        metavar="DURATION",
        help="Record retention, for late labels, deduplication and undo.",
    ),
    _make_size_option("--remember-size", help="Redis memory for those records."),
)
MESSAGE_LIMITS = (
    _make_size_option("--max-message-size", help="Reject larger messages."),
    _make_limit_option("--max-nesting", help="Reject deeper nesting."),
    _make_limit_option("--max-message-tokens", help="Reject messages with more tokens."),
    _make_size_option("--max-name-size", help="Reject longer ids and labels."),
)
MODEL_LIMITS = (
    _make_limit_option("--max-classes", help="Reject labels that would add more classes."),
    _make_limit_option("--max-fields", help="Above this, evict the rarest fields."),
    _make_limit_option("--max-tokens", help="Above this, evict the largest fields' rarest tokens."),
)
