"""Earlier weights of a model, and the state that decides when to go back to them.

Both are fields of `meta`, so they roll back and are exported with the weights themselves.
"""

from typing import NamedTuple, Self

import msgspec

from stream_nb.store.changelog import UnlearningBurst
from stream_nb.store.client import ModelStore
from stream_nb.store.connection import translate_errors

BURST_FIELD = "unlearning"
#: There is at most one checkpoint in each period of this many training examples.
_PERIOD = 64
_FIELDS = [f"checkpoint:{slot}" for slot in range(64)]
#: Holds the weights that the model had before its first periodic checkpoint.
FIRST_CHECKPOINT_FIELD = _FIELDS[0]


class WeightCheckpoint(NamedTuple):
    #: The weights were trained on no example from this sequence number on.
    sequence_number: int
    #: None for the initial weights.
    weights: bytes | None

    def serialize(self) -> str:
        return f"{self.sequence_number} {(self.weights or b'').decode()}"

    @classmethod
    def parse(cls, serialized: bytes) -> Self:
        sequence_number, _, weights = serialized.partition(b" ")
        return cls(int(sequence_number), weights or None)


def select_checkpoint_field(first_sequence_number: int, next_sequence_number: int) -> str | None:
    """Return the field for the weights after a commit of those examples, or None to store none.

    This is the Tower of Hanoi rotation: slot n is overwritten once in 2^n periods. So a
    logarithmic number of checkpoints covers all ages, and no worker has to know which exist.

    >>> [select_checkpoint_field(number - 1, number) for number in (63, 64, 128, 192, 256)]
    [None, 'checkpoint:1', 'checkpoint:2', 'checkpoint:1', 'checkpoint:3']
    """
    slot = (first_sequence_number // _PERIOD ^ next_sequence_number // _PERIOD).bit_length()
    return _FIELDS[slot] if slot else None


def read_checkpoints(store: ModelStore) -> dict[str, WeightCheckpoint]:
    """Return the checkpoints by field. A discarded one is stored as the empty string."""
    with translate_errors():
        values = store.redis.hmget(store.keys.meta, _FIELDS)
    return {
        field: WeightCheckpoint.parse(value)
        for field, value in zip(_FIELDS, values, strict=True)
        if value
    }


def read_burst(store: ModelStore) -> UnlearningBurst | None:
    """Return the stored state, or None if the model has never had a checkpoint."""
    serialized = store.read_meta_field(BURST_FIELD)
    return msgspec.json.decode(serialized, type=UnlearningBurst) if serialized else None
