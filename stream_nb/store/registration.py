"""The options of a model's last started worker, which `promote` needs and does not take.

The key is written outside commits, is not exported, and decides nothing about what is published.
"""

import msgspec
from msgspec import Struct

from stream_nb.store.client import ModelStore
from stream_nb.store.connection import translate_errors


class Registration(Struct, frozen=True):
    instance_id: str
    input: tuple[str, ...]
    labels: str | None
    where: str | None
    split: str | None
    #: The value of --output, which a promotion may have replaced.
    output: str
    can_read_promotions: bool
    #: The last promotion that the worker followed.
    promotion_id: str | None


def get_registration_key(store: ModelStore) -> str:
    return store.keys.prefix + "registration"


def write_registration(store: ModelStore, registration: Registration) -> None:
    with translate_errors():
        store.redis.set(get_registration_key(store), msgspec.json.encode(registration))


def read_registration(store: ModelStore, instance_id: str) -> Registration | None:
    """Return None unless a worker of the model instance `instance_id` has started."""
    with translate_errors():
        value = store.redis.get(get_registration_key(store))
    registration = msgspec.json.decode(value or b"null", type=Registration | None)
    return registration if registration and registration.instance_id == instance_id else None
