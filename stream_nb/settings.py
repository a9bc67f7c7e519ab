"""The settings that commands share, with their defaults. cli/options.py has the help texts."""

import re
import unicodedata
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import combinations, product, starmap
from typing import Literal

from stream_nb.errors import UsageError

FieldKind = Literal["category", "number", "text", "vector", "ignore"]

#: The tokenizer version of a new model.
TOKENIZER_VERSION = 2

DEFAULT_EMBEDDING_MODEL = "Xenova/all-MiniLM-L6-v2"
#: With a field's name, the key under which a record's features hold that field's embedding.
EMBEDDING_KEY_PREFIX = "stream-nb.embedding."

_NAME_SEPARATOR_PATTERN = re.compile(r"[\s_-]+")
#: An underscore between two words. It stays between digits, since `x_1_2` is not `x_12`, and
#: beside a wildcard, since `*_id` must not match `paid`.
_WORD_SEPARATOR_PATTERN = re.compile(r"(?<=[^.*?])(?:(?<!\d)_|_(?!\d))(?=[^.*?])")
_CAMEL_CASE_PATTERN = re.compile(r"(?<=[a-z0-9])(?=[A-Z])")
# Greedy up to the last @, because that character is often left unescaped in a password.
_URL_PASSWORD_PATTERN = re.compile(r"(://(?:[^\s:/@]*:)?)\S+@")
_SECRET_PROPERTY_PATTERN = re.compile(
    r"""((?:password|passphrase|secret|key\.pem|jaas\.config|oauthbearer\.config)=)[^\s'"]+""",
    re.IGNORECASE,
)


def mask_secrets(text: str) -> str:
    """Return `text` with URL passwords and secret properties masked, for printing or logging.

    >>> mask_secrets("no reply from rediss://app:p@ss@cache:6380/0")
    'no reply from rediss://app:***@cache:6380/0'
    >>> mask_secrets("sasl.password=hunter2")
    'sasl.password=***'
    """
    return _SECRET_PROPERTY_PATTERN.sub(r"\1***", _URL_PASSWORD_PATTERN.sub(r"\1***@", text))


def _convert_to_snake_case(name: str) -> str:
    folded = unicodedata.normalize("NFKC", name.strip() or name).casefold()
    # Case folding does not match Turkish's dotted and dotless i with their capitals.
    folded = folded.replace("i\u0307", "i").replace("\u0131", "i")
    return _NAME_SEPARATOR_PATTERN.sub("_", folded)


def normalize_field_name(name: str) -> str:
    """Return `name` without letter case, and without the separators between its words.

    >>> [normalize_field_name(name) for name in ("Ticket Text", "ticketText", "_id", "x-1-2")]
    ['tickettext', 'tickettext', '_id', 'x1_2']
    """
    return _WORD_SEPARATOR_PATTERN.sub("", _convert_to_snake_case(name))


def get_field_kind(
    name: str, rules: tuple[tuple[str, FieldKind], ...], tokenizer_version: int = TOKENIZER_VERSION
) -> FieldKind | None:
    """Return the kind of the last --field rule that matches a spelling of `name`, or None.

    >>> get_field_kind("Agent.ID", (("*", "text"), ("agent.*", "ignore")))
    'ignore'
    >>> [get_field_kind(name, (("*_id", "ignore"),)) for name in ("User ID", "userId", "paid")]
    ['ignore', 'ignore', None]
    """
    name = name.removeprefix(EMBEDDING_KEY_PREFIX)  # an embedding is ignored with its text
    for glob, kind in reversed(rules):
        if fnmatchcase(name.casefold(), glob.casefold()) or (
            tokenizer_version >= 2 and _matches_other_spelling(name, glob)
        ):
            return kind
    return None


def _matches_other_spelling(name: str, glob: str) -> bool:
    if "[" in glob:  # a hyphen in brackets is a range
        return normalize_field_name(name) == normalize_field_name(glob)
    spellings = {
        normalize_field_name(name),
        _convert_to_snake_case(name),
        _convert_to_snake_case(_CAMEL_CASE_PATTERN.sub("_", name)),
    }
    globs = {normalize_field_name(glob), _convert_to_snake_case(glob)}
    return any(starmap(fnmatchcase, product(spellings, globs)))


@dataclass(frozen=True)
class Settings:
    """Validated option values. Each field is named after its command-line option."""

    # Servers
    kafka: str = "localhost:9092"
    kafka_consumer: dict[str, str] = field(default_factory=dict, repr=False)
    kafka_producer: dict[str, str] = field(default_factory=dict, repr=False)
    oauth_callback: str | None = None
    redis: str = field(default="redis://localhost:6379/0", repr=False)
    model: str = "default"
    listen: str = "127.0.0.1:9464"

    # Topics
    input: tuple[str, ...] = ("events",)
    labels: str | None = None
    output: str = "predictions"
    dead_letter: str = "dead-letters"
    review: str | None = None
    review_rate: float = 1.0  # events per second, per worker
    start: Literal["earliest", "latest"] = "earliest"
    delivery: Literal["exactly-once", "at-least-once"] = "exactly-once"
    rebuild: bool = False
    accept_gap: bool = False

    # Reading messages
    format: Literal["json", "avro", "protobuf", "text"] = "json"
    schema_registry: str | None = field(default=None, repr=False)
    id_at: tuple[str, ...] = ("id",)
    label_at: str = "label"
    features_at: str = "features"
    where: str | None = None
    split: str | None = None
    labels_id_at: tuple[str, ...] = ()  # empty: same as id_at
    labels_label_at: str | None = None  # None: same as label_at
    labels_where: str | None = None
    fields: tuple[tuple[str, FieldKind], ...] = ()  # --field GLOB:KIND
    tokenizer_version: int = TOKENIZER_VERSION  # no option: a stored model has its own
    embed: tuple[str, ...] = ()
    embedding_model: str | None = None  # None: the stored model's, or DEFAULT_EMBEDDING_MODEL
    embedding_digest: str | None = None  # no option: a stored model has its own
    classes: tuple[str, ...] = ()

    # No options: `relabel` and `retire` store these with the model.
    class_aliases: tuple[tuple[str, str], ...] = ()  # each old name, and its current one
    retired_classes: tuple[str, ...] = ()

    # Learning
    id_scope: Literal["entity", "event"] = "entity"
    confirm_after: float | None = None  # seconds

    # Predicting
    scorer: Literal["adaptive", "textbook"] = "adaptive"
    alpha: float = 1.0
    min_confidence: float = 0.0
    class_min_confidences: tuple[tuple[str, float], ...] = ()  # --min-confidence CLASS=FRACTION
    max_novelty: float = 1.0
    costs: tuple[tuple[str, float], ...] = ()  # --cost CLASS=NUMBER
    top: int = 5
    explain: int = 0
    with_event: bool = False

    # Limits
    remember: float = 30 * 86400.0  # seconds
    remember_size: int = 512 * 2**20
    max_message_size: int = 2**20
    max_nesting: int = 32
    max_message_tokens: int = 50_000
    max_name_size: int = 256
    max_classes: int = 1000
    max_fields: int = 2000
    max_tokens: int = 2_000_000

    @property
    def group_id(self) -> str:
        """The Kafka consumer group of the model's workers."""
        return f"stream-nb.{self.model}"

    @property
    def repairs_topic(self) -> str:
        """The topic that carries the model's `undo` and `forget` requests."""
        return f"stream-nb.{self.model}.repairs"

    @property
    def replays_topic(self) -> str:
        """The topic that records which of the model's dead letters were replayed."""
        return f"stream-nb.{self.model}.replays"

    @property
    def input_topics(self) -> tuple[str, ...]:
        """The topics that carry events and labels."""
        return self.input if self.labels is None else (*self.input, self.labels)

    @property
    def vector_fields(self) -> tuple[str, ...]:
        """The embedded fields, then the `NAME:vector` fields, without those that are ignored."""
        rules = self.fields
        names = [name for name in self.embed if get_field_kind(name, rules) != "ignore"]
        names += [name for name, kind in rules if kind == get_field_kind(name, rules) == "vector"]
        return tuple({normalize_field_name(name): name for name in names}.values())

    def validate_embeddings(self) -> None:
        """Raise UsageError if the options for embeddings and vectors would have no effect."""
        if self.embedding_model and not self.embed:
            raise UsageError("--embedding-model has no effect without --embed FIELD.")
        for name in (*self.embed, *(name for name, kind in self.fields if kind == "vector")):
            if "*" in name or "?" in name:
                raise UsageError(f"An embedded or vector field cannot be a glob, got '{name}'.")
        for name in self.embed:
            if (kind := get_field_kind(name, self.fields)) in ("vector", "ignore"):
                raise UsageError(f"--embed {name} needs text, but --field makes it '{kind}'.")

    def validate_topics(self) -> None:
        """Raise UsageError if a topic has two roles.

        A worker would then consume its own output, or mix two kinds of message in one topic.
        """
        topic_roles = [("--input", topic) for topic in self.input] + [
            ("--labels", self.labels),
            ("--output", self.output),
            ("--dead-letter", self.dead_letter),
            ("--review", self.review),
            ("the model's repairs topic", self.repairs_topic),
        ]
        for (role, topic), (other_role, other_topic) in combinations(topic_roles, 2):
            if topic is not None and topic == other_topic:
                raise UsageError(
                    f"The topic '{topic}' is both {role} and {other_role}. "
                    "Use a separate topic for each."
                )
