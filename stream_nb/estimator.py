"""`NaiveBayes`: the model as a River classifier."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from itertools import starmap
from threading import Lock
from typing import Any, Literal, cast, get_args

import msgspec
import numpy as np
from river import base
from river.base.typing import ClfTarget, FeatureName
from river.utils import dataframe

from stream_nb.errors import InvalidMessageError, UsageError
from stream_nb.messages.feature_encoder import FEATURE_ENCODER, encode_features, is_missing
from stream_nb.model.model import Model
from stream_nb.model.scores import Explanation, Scores
from stream_nb.model.steps import NONE, Action, make_steps
from stream_nb.native.arrays import Float64Array, Int32Array
from stream_nb.settings import TOKENIZER_VERSION, FieldKind, Settings
from stream_nb.tokenizer.sentence_model import pin_sentence_model
from stream_nb.tokenizer.tokenizer import Tokenizer

type Features = Mapping[FeatureName, Any]

#: A kernel call costs as much as many examples, so up to this many are buffered until a prediction.
_MAX_BUFFERED_EXAMPLES = 256
#: Rows in one kernel call. `max_tokens` is also enforced after this many examples.
_BATCH_SIZE = 4096

_PICKLE_VERSION = 1
#: The attributes that a pickle stores in its own form, or that are derived from the parameters.
_INTERNAL_ATTRIBUTES = frozenset(
    {
        "_lock",
        "_model",
        "_tokenizer",
        "_tokenizer_version",
        "_embedding_digest",
        "_labels",
        "_class_indexes",
        "_buffered_rows",
        "_buffered_classes",
        "_uncommitted_count",
    }
)


def _encode_frame(frame: Any) -> list[bytes]:
    """Return each row of `frame` as a JSON object.

    Rows are encoded as structs where possible: unlike dicts, those need no Python code per row.
    """
    sorted_columns = sorted(frame.iter_columns(), key=lambda column: str(column.name))
    names = {f"f{index}": str(column.name) for index, column in enumerate(sorted_columns)}
    rows = zip(*(column.to_list() for column in sorted_columns), strict=True)
    try:
        row_type = msgspec.defstruct("Row", list(names), rename=names, gc=False)
    except ValueError:  # a column name has a quote or a control character
        dicts = [dict(zip(names.values(), row, strict=True)) for row in rows]
        return FEATURE_ENCODER.encode_lines(dicts).splitlines()
    lines = FEATURE_ENCODER.encode_lines(starmap(row_type, rows)).splitlines()
    return lines or [b"{}"] * len(frame)


def _validate_parameters(
    scorer: str, alpha: float, fields: Mapping[str, FieldKind], max_tokens: int
) -> None:
    if scorer not in ("adaptive", "textbook"):
        raise ValueError(f"scorer must be 'adaptive' or 'textbook', got {scorer!r}.")
    if not 0 <= alpha < math.inf:
        raise ValueError(f"alpha must be a finite number of 0 or more, got {alpha!r}.")
    if not max_tokens >= 1:
        raise ValueError(f"max_tokens must be at least 1, got {max_tokens!r}.")
    valid_kinds = get_args(FieldKind)
    for name, kind in fields.items():
        if kind not in valid_kinds:
            raise ValueError(
                f"fields[{name!r}] must be one of {', '.join(valid_kinds)}, got {kind!r}."
            )


def _raise_first_error(errors: Mapping[int, InvalidMessageError]) -> None:
    for error in errors.values():
        raise ValueError(f"A row was skipped: {error.detail}")


def _synchronize[F: Callable[..., Any]](method: F) -> F:
    """Run `method` under the estimator's lock: even a prediction writes to the model's arrays."""

    @wraps(method)
    def call_with_lock(self: NaiveBayes, *args: Any, **kwargs: Any) -> Any:
        with self._lock:
            return method(self, *args, **kwargs)

    return cast(F, call_with_lock)


class NaiveBayes(base.Classifier):
    """stream-nb's model in memory, with the worker's tokenizer, counts and scorers.

    It accepts raw strings, numbers, booleans, lists and nested dicts, and needs no scaler, encoder
    or bag of words before it. `None`, NaN and infinite numbers are missing values. Threads may
    share an instance: each call is atomic.

    Parameters
    ----------
    scorer
        `adaptive` learns a weight for each field's evidence. `textbook` is plain Naive Bayes.
    alpha
        The textbook scorer's additive smoothing. It may be 0.
    fields
        Maps a field name or glob to `category`, `number`, `text`, `vector` or `ignore`.
    max_tokens
        Above this many tokens, the least frequent tokens of the largest fields are evicted.
    embed
        The text fields to embed with a sentence model. It needs the extra `embeddings`.
    embedding_model
        That model's name on the Hugging Face hub, or its directory.

    Examples
    --------
    >>> model = NaiveBayes()
    >>> model.learn_one({"text": "please refund my order", "amount": 40}, "billing")
    >>> model.learn_one({"text": "the server is down"}, "ops")
    >>> model.predict_one({"text": "where is my refund"})
    'billing'
    """

    def __init__(
        self,
        scorer: Literal["adaptive", "textbook"] = "adaptive",
        alpha: float = Settings.alpha,
        fields: Mapping[str, FieldKind] | None = None,
        max_tokens: int = Settings.max_tokens,
        embed: str | Sequence[str] | None = None,
        embedding_model: str | None = None,
    ) -> None:
        _validate_parameters(scorer, alpha, fields or {}, max_tokens)
        self.scorer = scorer
        self.alpha = alpha
        self.fields = fields
        self._tokenizer_version = TOKENIZER_VERSION
        self.max_tokens = max_tokens
        self.embed = embed
        self.embedding_model = embedding_model
        self._embedding_digest: str | None = None
        try:
            settings = pin_sentence_model(self._build_settings())
        except UsageError as error:
            raise ValueError(str(error)) from None
        self._embedding_digest = settings.embedding_digest
        self._lock = Lock()
        self._model = Model(settings)
        self._tokenizer = Tokenizer(settings)
        #: The caller's label objects by class index, and the inverse mapping.
        self._labels: list[ClfTarget] = []
        self._class_indexes: dict[ClfTarget, int] = {}
        self._buffered_rows: list[bytes] = []
        self._buffered_classes: list[int] = []
        self._uncommitted_count = 0

    @property
    def _multiclass(self) -> bool:
        return True

    @_synchronize
    def learn_one(self, x: Features, y: ClfTarget) -> None:
        """Learn the features `x` with the label `y`."""
        row = encode_features(x)
        class_index = self._register_label(y)
        self._buffered_rows.append(row)
        self._buffered_classes.append(class_index)
        if len(self._buffered_rows) >= _MAX_BUFFERED_EXAMPLES:
            self._flush_and_predict([])

    @_synchronize
    def learn_many(self, X: Any, y: Any) -> None:
        """Learn the rows of the data frame `X` in order, as `learn_one` on each would."""
        rows = _encode_frame(dataframe.into_frame(X))
        labels = dataframe.into_series(y).to_list()
        if len(rows) != len(labels):
            raise ValueError(f"X has {len(rows)} rows, but y has {len(labels)} labels.")
        indexes = {label: self._register_label(label) for label in dict.fromkeys(labels)}
        for start in range(0, len(rows), _BATCH_SIZE):
            self._buffered_rows += rows[start : start + _BATCH_SIZE]
            self._buffered_classes += map(indexes.__getitem__, labels[start : start + _BATCH_SIZE])
            self._flush_and_predict([])

    @_synchronize
    def predict_proba_one(self, x: Features, **_: Any) -> dict[ClfTarget, float]:
        """Return each label's probability, highest first. It never abstains.

        The result is empty before the first training example.
        """
        scores = self._flush_and_predict([encode_features(x)])
        ranked = zip(scores.classes[-1].tolist(), scores.probabilities[-1].tolist(), strict=True)
        return {self._labels[index]: probability for index, probability in ranked if index != NONE}

    @_synchronize
    def predict_proba_many(self, X: Any) -> Any:
        """Return a data frame of the same library as `X`, with a column for each class."""
        frame = dataframe.into_frame(X)
        classes, probabilities = self._rank_classes(frame)
        table = np.zeros((len(frame), len(self._labels) + 1))  # NONE indexes the extra column
        np.put_along_axis(table, classes, probabilities, axis=1)
        return dataframe.to_native_frame(table[:, :-1], like=frame, columns=self._labels)

    @_synchronize
    def predict_many(self, X: Any) -> Any:
        """Return a series with the most probable label for each row of `X`."""
        frame = dataframe.into_frame(X)
        labels = [*self._labels, None]  # NONE indexes the extra item
        classes, _ = self._rank_classes(frame)
        predictions = [labels[index] for index in classes[:, 0].tolist()]
        return dataframe.to_native_series(predictions, name=None, like=frame)

    @_synchronize
    def explain_one(self, x: Features) -> Explanation:
        """Return the prior and each field's evidence, which add up to each class's score."""
        self._flush_and_predict([])
        tokens = self._tokenizer.tokenize([encode_features(x)])
        _raise_first_error(self._model.find_row_errors(tokens))
        return self._model.explain(tokens, 0)

    def __getstate__(self) -> dict[str, Any]:
        """Return a versioned state that refers to no class or module of stream-nb."""
        return {
            "version": _PICKLE_VERSION,
            # This also keeps the attributes that a subclass adds.
            "parameters": {
                name: value
                for name, value in vars(self).items()
                if name not in _INTERNAL_ATTRIBUTES
            },
            "tokenizer_version": self._tokenizer_version,
            "embedding_digest": self._embedding_digest,
            "labels": self._labels,
            "class_indexes": self._class_indexes,
            "model": self._model.dump_snapshot(),
            "buffered_rows": self._buffered_rows,
            "buffered_classes": self._buffered_classes,
            "uncommitted_count": self._uncommitted_count,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (version := state.get("version")) != _PICKLE_VERSION:
            raise ValueError(
                f"Unsupported NaiveBayes pickle version: expected {_PICKLE_VERSION}, got "
                f"{version}. Load it with the release of stream-nb that wrote it."
            )
        vars(self).update({"embed": None, "embedding_model": None} | state["parameters"])
        self._embedding_digest = state.get("embedding_digest")
        self._tokenizer_version = state.get("tokenizer_version", 1)
        settings = self._build_settings()
        self._lock = Lock()
        self._model = Model.from_snapshot(settings, state["model"])
        self._tokenizer = Tokenizer(settings)
        self._labels = list(state["labels"])
        self._class_indexes = dict(state["class_indexes"])
        self._buffered_rows = list(state["buffered_rows"])
        self._buffered_classes = list(state["buffered_classes"])
        self._uncommitted_count = state["uncommitted_count"]

    def _build_settings(self) -> Settings:
        # The other limits protect a shared worker and its Redis, so they are lifted here.
        return Settings(
            scorer=self.scorer,
            alpha=self.alpha,
            fields=tuple((self.fields or {}).items()),
            tokenizer_version=self._tokenizer_version,
            embed=(self.embed,) if isinstance(self.embed, str) else tuple(self.embed or ()),
            embedding_model=None if self.embedding_model is None else str(self.embedding_model),
            embedding_digest=self._embedding_digest,
            top=2**30,
            max_nesting=2**10,
            max_message_tokens=2**30,
            max_fields=self.max_tokens,
            max_tokens=self.max_tokens,
        )

    def _register_label(self, label: ClfTarget) -> int:
        """Return the class index of `label`. Labels with the same `str` are one class."""
        if (class_index := self._class_indexes.get(label)) is None:
            if is_missing(label):
                raise ValueError(f"A label is missing: got {label!r}. Drop the unlabeled rows.")
            class_index = self._model.register_class(str(label))
            self._class_indexes[label] = class_index
            if class_index == len(self._labels):
                self._labels.append(label)
        return class_index

    def _rank_classes(self, frame: Any) -> tuple[Int32Array, Float64Array]:
        """Return the [row, rank] class indexes and probabilities for the rows of `frame`."""
        rows = _encode_frame(frame)
        flushed = self._flush_and_predict([])  # also gives an empty frame's result its shape
        classes = [flushed.classes[:0]]
        probabilities = [flushed.probabilities[:0]]
        for start in range(0, len(rows), _BATCH_SIZE):
            scores = self._flush_and_predict(rows[start : start + _BATCH_SIZE])
            classes.append(scores.classes)
            probabilities.append(scores.probabilities)
        return np.concatenate(classes), np.concatenate(probabilities)

    def _flush_and_predict(self, events: Sequence[bytes]) -> Scores:
        """Learn the buffered examples, then predict `events`, and return the scores of both.

        An invalid row raises ValueError, but only after all the valid rows were processed.
        """
        rows = [*self._buffered_rows, *events]
        class_indexes = self._buffered_classes
        self._buffered_rows = []
        self._buffered_classes = []
        tokens = self._tokenizer.tokenize(rows)
        steps = make_steps(Action.PREDICT, np.arange(len(rows)))
        if class_indexes:
            steps["action"][: len(class_indexes)] = Action.LEARN
            steps["class_index"][: len(class_indexes)] = class_indexes
        if errors := self._model.find_row_errors(tokens):
            steps = np.delete(steps, list(errors))
        scores = self._model.run(tokens, steps)
        self._uncommitted_count += len(class_indexes)
        if self._uncommitted_count >= _BATCH_SIZE:
            self._model.mark_committed()
            self._uncommitted_count = 0
        _raise_first_error(errors)
        return scores
