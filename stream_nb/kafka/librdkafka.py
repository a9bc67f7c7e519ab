"""Every foreign call: kernels that move messages between librdkafka and packed columns.

They use the librdkafka that confluent-kafka has loaded, through its public C API. The one private
detail is where a confluent-kafka client keeps its `rd_kafka_t`, so pyproject.toml bounds that
dependency to tested releases. Pointers are passed as 64-bit integers.
"""

import ctypes
from functools import cache
from typing import Any, NamedTuple

import confluent_kafka.cimpl
import numpy as np
from llvmlite import binding  # type: ignore[import-untyped]
from numba import types
from numba.np.numpy_support import from_dtype

from stream_nb.messages.headers import HEADER_PREFIX_SIZE, read_header
from stream_nb.native.arrays import Array, ByteArray, Int32Array, Int64Array, StructRow
from stream_nb.native.columns import Spans
from stream_nb.native.jit import c_callback, inline, intrinsic, kernel, subroutine

library = ctypes.CDLL(confluent_kafka.cimpl.__file__)

_C_TYPES: dict[str, Any] = {"p": types.int64, "i": types.int32, "v": types.void}


def _declare(name: str, signature: str) -> Any:
    """Return a C function for kernels. `signature` is `RESULT(PARAMETERS)` in `_C_TYPES` codes."""
    binding.add_symbol(name, ctypes.cast(library[name], ctypes.c_void_p).value)
    result, *parameters = (_C_TYPES[code] for code in signature if code in _C_TYPES)
    return types.ExternalFunction(name, result(*parameters))


_consume_batch_queue = _declare("rd_kafka_consume_batch_queue", "p(pipp)")
_error_code = _declare("rd_kafka_error_code", "i(p)")
_error_destroy = _declare("rd_kafka_error_destroy", "v(p)")
_header_add = _declare("rd_kafka_header_add", "i(ppppp)")
_header_get_all = _declare("rd_kafka_header_get_all", "i(ppppp)")
_headers_destroy = _declare("rd_kafka_headers_destroy", "v(p)")
_headers_new = _declare("rd_kafka_headers_new", "p(p)")
_message_destroy = _declare("rd_kafka_message_destroy", "v(p)")
_message_headers = _declare("rd_kafka_message_headers", "i(pp)")
_message_timestamp = _declare("rd_kafka_message_timestamp", "p(pp)")
_produce_batch = _declare("rd_kafka_produce_batch", "i(piipi)")
_produceva = _declare("rd_kafka_produceva", "p(ppp)")
_queue_destroy = _declare("rd_kafka_queue_destroy", "v(p)")
_queue_forward = _declare("rd_kafka_queue_forward", "v(pp)")
_queue_get_partition = _declare("rd_kafka_queue_get_partition", "p(ppi)")
_topic_destroy = _declare("rd_kafka_topic_destroy", "v(p)")
_topic_name = _declare("rd_kafka_topic_name", "p(p)")
_topic_new = _declare("rd_kafka_topic_new", "p(ppp)")
_memcpy = _declare("memcpy", "p(ppp)")
_strcmp = _declare("strcmp", "i(pp)")
_strlen = _declare("strlen", "p(p)")

#: rd_kafka_message_t
_MESSAGE = np.dtype(
    [("error_code", "i4"), ("topic", "i8"), ("partition", "i4")]
    + [(name, "i8") for name in ("value", "value_size", "key", "key_size", "offset", "opaque")],
    align=True,
)
#: rd_kafka_vu_t is a type tag and a 64-byte union, and so nine words.
_ARGUMENT_WORDS = 9
_TOPIC_TAG, _PARTITION_TAG, _VALUE_TAG, _KEY_TAG, _OPAQUE_TAG, _FLAGS_TAG = range(2, 8)
_HEADERS_TAG = 10
_COPY_FLAG = 0x2
_QUEUE_FULL = confluent_kafka.KafkaError._QUEUE_FULL

#: This many messages stay in the CPU cache between a batch call and the loop over its results.
CHUNK_MESSAGES = 256
#: The rows of the table that `consume_messages` fills. A null key or value ends before its start.
ERROR_CODE, TOPIC_INDEX, PARTITION, OFFSET, TIMESTAMP = range(5)
VALUE_START, VALUE_END, KEY_START, KEY_END, HEADERS_START, HEADERS_END = range(5, 11)
TABLE_ROWS = 11
#: The delivery status of a message until its report is served. No error has this code.
DELIVERY_PENDING = 2**30


class ConsumerQueue(NamedTuple):
    client: int
    queue: int
    #: NUL-terminated, and each partition to read as [topic index, partition].
    topic_names: Spans
    partitions: Int64Array
    #: Messages that were dequeued but not copied are `pointers[cursor[0] : cursor[1]]`.
    pointers: Int64Array
    cursor: Int64Array


def get_client_handle(client: Any) -> int:
    """Return the `rd_kafka_t` of a confluent-kafka client: the first field of its C struct."""
    return ctypes.c_int64.from_address(id(client) + object.__basicsize__).value


def call_function(name: str, *pointers: int) -> int:
    """Call a function whose parameters are pointers, and return its result as a pointer."""
    prototype = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * len(pointers))
    return int(prototype((name, library))(*pointers))


def record_deliveries_in_place(producer: Any) -> None:
    """Make each delivery report write its error code to the status that `produce_messages` got.

    confluent-kafka's own callback reports only messages from `Producer.produce`, which must not be
    called afterwards.
    """
    config = call_function("rd_kafka_conf", get_client_handle(producer))
    call_function("rd_kafka_conf_set_dr_msg_cb", config, _compile_delivery_callback().address)


@cache
def _compile_delivery_callback() -> Any:
    return c_callback(types.void(types.int64, types.int64, types.int64), _record_delivery)


def _record_delivery(_client: int, pointer: int, _opaque: int) -> None:
    _memcpy(_view_message(pointer)["opaque"], pointer, 4)  # the error code is the first field


@intrinsic
def _view_message(_typing_context: Any, _pointer: Any) -> Any:
    """Return the `_MESSAGE` at an address. numba represents a record as a pointer."""
    record_type = from_dtype(_MESSAGE)

    def generate_code(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(record_type))

    return record_type(types.int64), generate_code


@inline
def _get_address(array: Array, byte_offset: int) -> int:
    return np.int64(array.ctypes.data) + byte_offset  # type: ignore[return-value]


@kernel
def consume_messages(
    source: ConsumerQueue, timeout_ms: int, max_bytes: int, table: Array, buffer: ByteArray
) -> tuple[int, int, int]:
    """Move messages and error events into `table` and `buffer`, up to about `max_bytes`.

    Only the first message is waited for. Return the message count, the bytes written, and the size
    of the next message: -1 if the queue was drained, and 0 if it is unknown.
    """
    _forward_partitions(source)
    scratch = np.zeros(4, np.int64)
    cursor = source.cursor
    count = 0
    size = 0
    topic = 0
    topic_index = -1
    while count < table.shape[1] and size < max_bytes:
        if cursor[0] == cursor[1]:
            address = _get_address(source.pointers, 0)
            cursor[0] = 0
            cursor[1] = _consume_batch_queue(source.queue, 0, address, CHUNK_MESSAGES)
            if cursor[1] == 0 and count == 0:
                cursor[1] = _consume_batch_queue(source.queue, timeout_ms, address, 1)
            if cursor[1] == 0:
                return count, size, -1
        pointer = source.pointers[cursor[0]]
        message = _view_message(pointer)
        message_size = message["value_size"] + message["key_size"]
        message_size += _copy_headers(pointer, scratch, buffer, -1)
        if size + message_size > len(buffer):
            return count, size, message_size
        if message["topic"] != topic:
            topic = message["topic"]
            topic_index = _find_topic_index(source.topic_names, topic)
        table[ERROR_CODE, count] = message["error_code"]
        table[TOPIC_INDEX, count] = topic_index
        table[PARTITION, count] = message["partition"]
        table[OFFSET, count] = message["offset"]
        table[TIMESTAMP, count] = _message_timestamp(pointer, 0)
        for row, field, field_size in (
            (VALUE_START, message["value"], message["value_size"]),
            (KEY_START, message["key"], message["key_size"]),
        ):
            table[row, count] = size + (field == 0)
            if field:
                _memcpy(_get_address(buffer, size), field, field_size)
                size += field_size
            table[row + 1, count] = size
        table[HEADERS_START, count] = size
        if message_size > message["value_size"] + message["key_size"]:
            size += _copy_headers(pointer, scratch, buffer, size)
        table[HEADERS_END, count] = size
        _message_destroy(pointer)
        cursor[0] += 1
        count += 1
    return count, size, 0


@subroutine
def _forward_partitions(source: ConsumerQueue) -> None:
    """Route the partitions' messages to `source.queue`.

    librdkafka undoes this, asynchronously, whenever it restarts a partition's fetcher. The messages
    then wait in the partition's own queue, in order, until the next call.
    """
    names, name_starts, _ = source.topic_names
    for index in range(len(source.partitions)):
        name = _get_address(names, name_starts[source.partitions[index, 0]])
        partition_queue = _queue_get_partition(source.client, name, source.partitions[index, 1])
        _queue_forward(partition_queue, source.queue)
        _queue_destroy(partition_queue)


@subroutine
def _find_topic_index(topic_names: Spans, topic: int) -> int:
    names, starts, _ = topic_names
    for index in range(len(starts) if topic else 0):
        if _strcmp(_topic_name(topic), _get_address(names, starts[index])) == 0:
            return index
    return -1


@subroutine
def _copy_headers(pointer: int, scratch: Int64Array, buffer: ByteArray, offset: int) -> int:
    """Return the size of a message's packed headers, and write them unless `offset` is negative."""
    if _view_message(pointer)["error_code"] or _message_headers(pointer, _get_address(scratch, 0)):
        return 0
    name_output = _get_address(scratch, 8)
    size = 0
    index = 0
    while not _header_get_all(scratch[0], index, name_output, name_output + 8, name_output + 16):
        name = scratch[1]
        value = scratch[2]
        name_size = _strlen(name)
        value_size = scratch[3] if value else 0
        if offset >= 0:
            target = _get_address(buffer, offset + size)
            scratch[1] = name_size | (value_size if value else -1) << 32
            _memcpy(target, name_output, HEADER_PREFIX_SIZE)
            _memcpy(target + HEADER_PREFIX_SIZE, name, name_size)
            _memcpy(target + HEADER_PREFIX_SIZE + name_size, value, value_size)
        size += HEADER_PREFIX_SIZE + name_size + value_size
        index += 1
    return size


@kernel
def produce_messages(
    client: int,
    topic_name: ByteArray,
    partition: int,
    columns: tuple[Spans, Spans, Spans],
    statuses: Int32Array,
    first_index: int,
) -> int:
    """Enqueue copies of the messages from `first_index` on. Return where the queue became full.

    `columns` has the values, keys and headers. Each of `statuses` gets an error code now or from
    the delivery report, so that array must outlive the reports.
    """
    values, keys, headers = columns
    _, header_starts, header_ends = headers
    topic = _topic_new(client, _get_address(topic_name, 0), 0)
    if topic == 0:
        raise ValueError("librdkafka rejected the topic name")
    chunk = np.zeros(CHUNK_MESSAGES, _MESSAGE)
    arguments = np.zeros((7, _ARGUMENT_WORDS), np.int64)
    index = first_index
    while index < len(statuses):
        # The batch call takes no headers, so a message that has some is a chunk of its own.
        has_headers = header_ends[index] > header_starts[index]
        count = 0
        while count < min(1 if has_headers else CHUNK_MESSAGES, len(statuses) - index):
            row = index + count
            if count and header_ends[row] > header_starts[row]:
                break
            chunk[count]["value"], chunk[count]["value_size"] = _locate_item(values, row)
            chunk[count]["key"], chunk[count]["key_size"] = _locate_item(keys, row)
            chunk[count]["opaque"] = _get_address(statuses, row * statuses.itemsize)
            count += 1
        if has_headers:
            _produce_with_headers(client, topic, partition, chunk[0], headers, index, arguments)
        else:
            _produce_batch(topic, partition, _COPY_FLAG, _get_address(chunk, 0), count)
        for message in chunk[:count]:
            if message["error_code"] == _QUEUE_FULL:  # so it was for the rest of the chunk
                _topic_destroy(topic)
                return index
            if message["error_code"]:
                statuses[index] = message["error_code"]
            index += 1
    _topic_destroy(topic)
    return index


@inline
def _locate_item(column: Spans, row: int) -> tuple[int, int]:
    buffer, starts, ends = column
    if ends[row] < starts[row]:
        return 0, 0
    return _get_address(buffer, starts[row]), ends[row] - starts[row]


@subroutine
def _produce_with_headers(
    client: int,
    topic: int,
    partition: int,
    message: StructRow,
    headers: Spans,
    row: int,
    arguments: Int64Array,
) -> None:
    buffer, starts, ends = headers
    header_list = _headers_new(4)
    offset = starts[row]
    while offset < ends[row]:
        name_start, value_start, value_size, offset = read_header(buffer, offset)
        name = _get_address(buffer, name_start)
        value = _get_address(buffer, value_start) if value_size >= 0 else 0
        _header_add(header_list, name, value_start - name_start, value, max(value_size, 0))
    _set_argument(arguments, 0, _TOPIC_TAG, topic, 0)
    _set_argument(arguments, 1, _PARTITION_TAG, partition, 0)
    _set_argument(arguments, 2, _VALUE_TAG, message["value"], message["value_size"])
    _set_argument(arguments, 3, _KEY_TAG, message["key"], message["key_size"])
    _set_argument(arguments, 4, _OPAQUE_TAG, message["opaque"], 0)
    _set_argument(arguments, 5, _FLAGS_TAG, _COPY_FLAG, 0)
    _set_argument(arguments, 6, _HEADERS_TAG, header_list, 0)
    error = _produceva(client, _get_address(arguments, 0), len(arguments))
    message["error_code"] = _error_code(error) if error else 0
    if error:  # otherwise librdkafka owns the headers
        _error_destroy(error)
        _headers_destroy(header_list)


@inline
def _set_argument(arguments: Int64Array, index: int, tag: int, first: int, second: int) -> None:
    """A little-endian word also holds the union's narrower members."""
    arguments[index, 0] = tag
    arguments[index, 1] = first
    arguments[index, 2] = second
