"""`stream-nb run` with breakpoints, and with a way to dump its replica.

A breakpoint is a file in the control directory, named for a step. The worker that reaches the step
deletes the file and sends itself the signal whose number the file holds.
"""

import os
import pickle
import signal
import sys
from functools import wraps

#: In the order in which a commit reaches them.
STEPS = (
    "before-kafka",  # learned locally
    "outputs-sent",  # in an open transaction, without the offsets
    "offsets-sent",  # in an open transaction
    "between",  # committed to Kafka
    "before-redis",  # about to run the script, and holding the commit lock under contention
    "after-redis",  # committed to both
)
#: A worker that owns all partitions commits one batch while it learns the next.
PIPELINED_STEP = "pipelined"
#: An environment variable: the maximum messages in a batch, so that a short backlog is pipelined.
BATCH_SIZE_VARIABLE = "FAULTS_BATCH_SIZE"
#: An environment variable: the timeout for reading the group's offsets, so a wait is logged soon.
GROUP_OFFSETS_TIMEOUT_VARIABLE = "FAULTS_GROUP_OFFSETS_TIMEOUT"


def run_instrumented_worker(arguments, environment, log_path, control_directory):
    with log_path.open("ab") as log_file:
        os.dup2(log_file.fileno(), 1)
        os.dup2(log_file.fileno(), 2)
    os.environ.clear()
    os.environ.update(environment)
    _install_breakpoints(control_directory)
    from stream_nb.cli import main

    sys.argv = ["stream-nb", *arguments]
    main()


def dump_replica(replica):
    """Return the commit id, the class counts, and the count entries by (table, token, class)."""
    from stream_nb.model.deltas import parse_entries

    count_entries = {
        (table.name, token, class_name): count
        for table in replica.model.dump_tables()
        for token, class_name, count in parse_entries(table.entries)
    }
    return replica.position.commit_id, replica.model.get_class_counts(), count_entries


def _wrap_method(owner, name, before=lambda _: None, after=lambda _: None):
    method = getattr(owner, name)

    @wraps(method)
    def wrapper(self, *arguments, **options):
        before(self)
        result = method(self, *arguments, **options)
        after(self)
        return result

    setattr(owner, name, wrapper)


def _install_breakpoints(control_directory):
    from stream_nb.kafka import consumer, offsets, output_producer
    from stream_nb.store.client import ModelStore
    from stream_nb.worker.committer import Committer
    from stream_nb.worker.learner_stage import LearnerStage

    def reach_step(step, before_signal=lambda: None):
        breakpoint_path = control_directory / step
        if breakpoint_path.exists():
            signal_number = int(breakpoint_path.read_text())
            before_signal()
            breakpoint_path.unlink()
            # Sent to this thread, so that it executes nothing more before the signal takes effect.
            signal.raise_signal(signal_number)

    def break_at(step):
        return lambda _: reach_step(step)

    class InstrumentedProducer(output_producer.BatchProducer):
        def send_offsets_to_transaction(self, *arguments):
            reach_step("outputs-sent", lambda: self.flush(5))
            super().send_offsets_to_transaction(*arguments)
            reach_step("offsets-sent", lambda: self.flush(5))

    def serve_dump_request(learner_stage):
        request_path = control_directory / "dump-request"
        if request_path.exists():
            dump = pickle.dumps(dump_replica(learner_stage.replica))
            (control_directory / "replica-dump").write_bytes(dump)
            request_path.unlink()

    if BATCH_SIZE_VARIABLE in os.environ:
        consumer.MAX_BATCH_MESSAGES = int(os.environ[BATCH_SIZE_VARIABLE])
    if GROUP_OFFSETS_TIMEOUT_VARIABLE in os.environ:
        offsets.GROUP_OFFSETS_TIMEOUT = float(os.environ[GROUP_OFFSETS_TIMEOUT_VARIABLE])
    output_producer.BatchProducer = InstrumentedProducer
    _wrap_method(Committer, "_commit_pipelined", break_at(PIPELINED_STEP))
    _wrap_method(Committer, "publish", break_at("before-kafka"), break_at("between"))
    _wrap_method(ModelStore, "commit", break_at("before-redis"), break_at("after-redis"))
    _wrap_method(LearnerStage, "process_batch", after=serve_dump_request)
