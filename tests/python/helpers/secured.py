"""Clusters with TLS and tokens, and raw calls to them."""

import grpc

import paramd
from raw_grpc import NO_PROXY

Code = grpc.StatusCode


def secured_cluster(authority, *more, shards=2):
    args = [*authority.daemon_args(), *more]
    return paramd.LocalCluster(shards, daemon_args=args, credentials=authority.client)


def connect_with(address, folder, *, identify=True):
    ca, key, chain = ((folder / name).read_bytes() for name in ("ca.crt", "tls.key", "tls.crt"))
    credentials = grpc.ssl_channel_credentials(ca, *((key, chain) if identify else ()))
    return grpc.secure_channel(address, credentials, options=NO_PROXY)


def bearer(token):
    return [("authorization", f"Bearer {token}")]


def code_of(channel, path, metadata=()):
    """Makes a call with one empty message, and returns its outcome."""
    call = channel.stream_stream(path)(iter([b""]), metadata=metadata, timeout=30)
    try:
        next(call, None)
    except grpc.RpcError as error:
        return error.code()
    call.cancel()
    return Code.OK


def status_code(channel, token):
    return code_of(channel, "/paramd.v1.Coordinator/GetStatus", bearer(token))
