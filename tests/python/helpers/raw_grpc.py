"""Talks to a daemon as any gRPC client could, without paramd's own."""

import queue

import grpc
from google.protobuf import descriptor_pool, message_factory
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

NO_PROXY = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]


def connect(address):
    return grpc.insecure_channel(address, options=NO_PROXY)


class Schema:
    """The services and messages, as a daemon without tokens reflects them."""

    def __init__(self, channel):
        database = ProtoReflectionDescriptorDatabase(channel)
        self._pool = descriptor_pool.DescriptorPool(database)
        self.service_names = list(database.get_services())

    def methods(self, service):
        return self._pool.FindServiceByName(service).methods

    def __getitem__(self, name):
        descriptor = self._pool.FindMessageTypeByName(f"paramd.v1.{name}")
        return message_factory.GetMessageClass(descriptor)


class Conversation:
    """One bidirectional stream of raw bytes."""

    def __init__(self, channel, method, metadata=()):
        self.outgoing = queue.SimpleQueue()
        self.incoming = channel.stream_stream(method)(
            iter(self.outgoing.get, None), timeout=60, metadata=metadata
        )

    def send(self, message):
        self.outgoing.put(message if isinstance(message, bytes) else message.SerializeToString())

    def finish(self):
        self.outgoing.put(None)
        return list(self.incoming)
