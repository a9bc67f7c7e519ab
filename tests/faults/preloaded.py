"""Imported once by the fork server, so that each forked worker starts seconds sooner."""

import river.drift  # noqa: F401

import stream_nb.cli.run
import stream_nb.worker.main  # noqa: F401
from stream_nb.settings import Settings
from stream_nb.worker.warm import warm_up

warm_up(Settings())
