import gc
import time
import weakref

from stream_nb.kafka.batch_producer import BatchProducer
from stream_nb.kafka.clients import create_client

OAUTH_CONFIG = {
    "security.protocol": "SASL_PLAINTEXT",
    "sasl.mechanism": "OAUTHBEARER",
    "oauth_cb": lambda _: ("token", time.time() + 3600),
    "log_level": 0,
}


def test_client_with_a_token_callback_is_freed_by_the_next_client_and_never_by_a_collection():
    """A collection may run inside the callback, where destroying the client aborts the process."""
    cycle = [create_client(BatchProducer, OAUTH_CONFIG)]
    reference = weakref.ref(cycle[0])
    cycle.append(cycle)
    del cycle

    gc.collect()
    assert reference() is not None
    create_client(BatchProducer, OAUTH_CONFIG)
    assert reference() is None
