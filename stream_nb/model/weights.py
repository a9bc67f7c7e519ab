"""The stored form of the learned weights. Loads no numba."""

from typing import Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from stream_nb.native.arrays import StructArray
from stream_nb.tokenizer.token_types import FIELD_PAIRS_NAME, TokenType

#: A feature group has one weight for each of these evidence components; adaptive.py defines them.
COMPONENT_NAMES = ("all", "share", "recent", "mistakes")
ALL, SHARE, RECENT, MISTAKES = range(len(COMPONENT_NAMES))

#: The priors' weights and the components' gains are stored as feature groups that no token has.
PRIOR_GROUP = (FIELD_PAIRS_NAME, TokenType.VALUE.external_name)
_GAIN_GROUP = (FIELD_PAIRS_NAME, TokenType.WORD.external_name)

#: One class's parameters. class_mixing.py explains the last four.
CLASS_WEIGHTS_DTYPE = np.dtype(
    [
        ("bias", "<f4"),
        ("bias_squared_gradients", "<f4"),
        ("mixing_weight", "<f4"),
        ("mixing_squared_gradients", "<f4"),
        # The source class's index, plus one; 0 for none. In `Weights`, it indexes `class_names`.
        ("source_position", "<i4"),
        ("votes", "<i4"),
    ]
)


#: A feature group's running mean of the share of learned tokens that were new. See novelty.py.
UNSEEN_RATE_DTYPE = np.dtype([("rate", "<f4"), ("token_count", "<f4")])


class Weights(msgspec.Struct):
    """The weights of feature groups and classes, by name. It is stored as JSON."""

    #: Each feature group's field name and the external name of its token type.
    groups: list[tuple[str, str]] = msgspec.field(name="slots")
    class_names: list[str] = msgspec.field(name="classes")
    #: Little-endian float32: for each group its weights, then their accumulated squared gradients.
    group_bytes: bytes = msgspec.field(name="slot_values")
    #: One CLASS_WEIGHTS_DTYPE for each class.
    class_bytes: bytes = msgspec.field(name="class_values")
    #: One UNSEEN_RATE_DTYPE for each group. Format 1 has none.
    unseen_rate_bytes: bytes = msgspec.field(default=b"", name="unseen_rates")
    #: As `group_bytes`, for each frequency bin up to the last trained one. Format 1 has none.
    bin_bytes: bytes = msgspec.field(default=b"", name="bin_values")
    #: The logarithm of calibration.py's temperature, and its accumulated squared gradients.
    temperature: tuple[float, float] = (0.0, 0.0)
    #: See `VectorState.dump_weights`.
    vector_weights: dict[str, tuple[float, float]] = {}

    @classmethod
    def parse(cls, serialized: bytes) -> Self:
        return msgspec.json.decode(serialized, type=cls)

    def serialize(self) -> bytes:
        return msgspec.json.encode(self)

    @property
    def group_weights(self) -> NDArray[np.float32]:
        """`group_bytes` as a read-only [group, 2, component] array."""
        return np.frombuffer(self.group_bytes, "<f4").reshape(-1, 2, len(COMPONENT_NAMES))

    @property
    def bin_weights(self) -> NDArray[np.float32]:
        """`bin_bytes` as a read-only [bin, 2, component] array."""
        return np.frombuffer(self.bin_bytes, "<f4").reshape(-1, 2, len(COMPONENT_NAMES))

    @property
    def class_weights(self) -> StructArray:
        """`class_bytes` as a read-only array."""
        return np.frombuffer(self.class_bytes, CLASS_WEIGHTS_DTYPE)

    @property
    def unseen_rates(self) -> StructArray:
        """`unseen_rate_bytes` as a read-only array, with an element for each group."""
        if not self.unseen_rate_bytes:
            return np.zeros(len(self.groups), UNSEEN_RATE_DTYPE)
        return np.frombuffer(self.unseen_rate_bytes, UNSEEN_RATE_DTYPE)

    def get_effective_weights(self) -> dict[tuple[str, str], dict[str, float]]:
        """Return weight * gain, by feature group and component name."""
        weights_by_group = dict(zip(self.groups, self.group_weights[:, 0], strict=True))
        gains = weights_by_group.pop(_GAIN_GROUP, 1)
        return {
            group: dict(zip(COMPONENT_NAMES, (weights * gains).tolist(), strict=True))
            for group, weights in weights_by_group.items()
        }
