"""Builds Protobuf message classes, and serializes with confluent-kafka's own serializer."""

from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.common.protobuf import _init_pool
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import MessageField, SerializationContext
from google.protobuf import text_format
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message_factory import GetMessageClass


def build_message_class(full_name, *file_texts):
    """Return a message class from file descriptors in Protobuf's text format."""
    pool = DescriptorPool()
    _init_pool(pool)
    for text in file_texts:
        pool.Add(text_format.Parse(text, FileDescriptorProto(syntax="proto3")))
    return GetMessageClass(pool.FindMessageTypeByName(full_name))


def create_serializer(registry, message_class, config=None):
    """Return a function that returns the value and the headers of a message."""
    client = SchemaRegistryClient({"url": registry.url})
    serializer = ProtobufSerializer(message_class, client, config)

    def serialize(message):
        context = SerializationContext("events", MessageField.VALUE, [])
        return serializer(message, context), context.headers

    return serialize
