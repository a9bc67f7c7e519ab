"""What a worker checks in Kafka before it joins its group."""

import logging

from stream_nb.errors import FatalError
from stream_nb.kafka.admin import ClusterClient
from stream_nb.kafka.permissions import (
    describe_denial,
    get_repairs_use,
    is_repairs_access_required,
    list_worker_topics,
)
from stream_nb.settings import Settings

logger = logging.getLogger(__name__)


def connect_cluster(settings: Settings) -> ClusterClient:
    """Return a client that auto-creates topics, and log what may make the worker fail later."""
    cluster = ClusterClient(settings, create_topics=True)
    repairs_use = get_repairs_use(settings)
    if denied_uses := cluster.find_denied_uses([*list_worker_topics(settings), repairs_use]):
        if repairs_use in denied_uses and is_repairs_access_required(settings):
            raise FatalError(describe_denial(*denied_uses))
        # Only a warning: a broker with another authorizer may allow what it does not report.
        logger.warning("%s", describe_denial(*denied_uses))
    if settings.delivery == "exactly-once" and (warning := cluster.get_version_warning()):
        logger.warning("%s", warning)
    return cluster
