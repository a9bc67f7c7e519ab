"""`LiveModel`: a stored model's predictions, in the caller's process."""

import os
import sys
from collections.abc import Iterable, Mapping
from itertools import batched
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypedDict, Unpack
from weakref import finalize

import msgspec
from msgspec import Meta

from stream_nb.messages.feature_encoder import encode_features
from stream_nb.serving.export_store import load_exported_replica
from stream_nb.serving.follower import ReplicaFollower
from stream_nb.serving.predictor import Predictor
from stream_nb.settings import Settings

#: Rows in one kernel call. Other threads wait for it.
_BATCH_SIZE = 256

type _Fraction = Annotated[float, Meta(ge=0, le=1)]
type _PositiveInteger = Annotated[int, Meta(ge=1)]


class PredictionOptions(TypedDict, total=False):
    """The command-line options with the same names. The model stores none of them."""

    scorer: Literal["adaptive", "textbook"]
    alpha: Annotated[float, Meta(ge=0, le=sys.float_info.max)]
    min_confidence: _Fraction
    #: `--min-confidence CLASS=FRACTION`.
    class_min_confidences: dict[str, _Fraction]
    max_novelty: _Fraction
    #: `--cost CLASS=NUMBER`.
    costs: dict[str, Annotated[float, Meta(gt=0, le=sys.float_info.max)]]
    top: _PositiveInteger
    explain: Annotated[int, Meta(ge=0)]
    #: Another location of the stored model's sentence model.
    embedding_model: str
    max_message_size: _PositiveInteger
    max_nesting: _PositiveInteger
    max_message_tokens: _PositiveInteger


class LiveModel:
    """A read-only copy of a model that workers train. Any number of threads may predict with it.

    Create one with `from_redis` or `from_export`. Its predictions are not recorded.
    """

    def __init__(self, predictor: Predictor, follower: ReplicaFollower | None = None) -> None:
        self._predictor = predictor
        self._follower = follower
        if follower:
            finalize(self, follower.stop)

    @classmethod
    def from_redis(
        cls,
        url: str = Settings.redis,
        model: str = Settings.model,
        **options: Unpack[PredictionOptions],
    ) -> Self:
        """Load `model`, and follow its commits on a thread until `close`.

        Raise RetriableError if Redis is unavailable, or FatalError if it lacks the model. Later
        outages only delay updates. The thread does not survive a fork.
        """
        predictor = Predictor()
        follower = ReplicaFollower(_build_settings(options, redis=url, model=model), predictor)
        follower.load_replica()
        follower.start()
        return cls(predictor, follower)

    @classmethod
    def from_export(
        cls, path: str | os.PathLike[str], **options: Unpack[PredictionOptions]
    ) -> Self:
        """Load a file that `stream-nb export` wrote. This needs no server."""
        predictor = Predictor()
        predictor.set_replica(load_exported_replica(_build_settings(options), Path(path)))
        return cls(predictor)

    @property
    def staleness(self) -> float | None:
        """Seconds since this copy was last known to equal Redis, or None for an export."""
        return self._follower.staleness if self._follower else None

    def predict_one(self, features: Mapping[Any, Any]) -> dict[str, Any]:
        """Return the message that a worker would publish for `features`, with None as its id."""
        return self.predict_many([features])[0]

    def predict_many(self, rows: Iterable[Mapping[Any, Any]]) -> list[dict[str, Any]]:
        """Return `predict_one` of each row. Raise ValueError if a worker would reject one."""
        predictions: list[dict[str, Any]] = []
        for batch in batched(rows, _BATCH_SIZE, strict=False):
            events = [b'{"features":%b}' % encode_features(features) for features in batch]
            result = self._predictor.predict_events(events)
            if result.errors:
                row = min(result.errors)
                detail = result.errors[row].detail
                raise ValueError(f"Row {len(predictions) + row} is invalid: {detail}.")
            predictions += map(msgspec.json.decode, result.predictions)
        return predictions

    def close(self) -> None:
        """Stop following Redis. Predictions continue with the last state."""
        if self._follower:
            self._follower.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _build_settings(options: PredictionOptions, **fields: Any) -> Settings:
    """Raise TypeError for an unknown option, and ValueError for an invalid value."""
    if unknown_names := options.keys() - PredictionOptions.__optional_keys__:
        valid_names = ", ".join(sorted(PredictionOptions.__optional_keys__))
        raise TypeError(f"Unknown option {min(unknown_names)!r}. The options are {valid_names}.")
    for name, value in msgspec.convert(options, PredictionOptions).items():
        fields[name] = tuple(value.items()) if isinstance(value, dict) else value
    return Settings(**fields)
