"""Connects to rabbitgate and explains its failures."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import cast

import grpc


def connect() -> grpc.Channel:
    """Makes a mutual TLS channel from the RABBITGATE_* variables."""
    ca, key, cert = (Path(os.environ[f"RABBITGATE_{name}"]).read_bytes() for name in ("CA", "KEY", "CERT"))
    address = os.environ.get("RABBITGATE_ADDRESS", "localhost:50051")
    return grpc.secure_channel(address, grpc.ssl_channel_credentials(ca, key, cert))


def describe(error: grpc.RpcError) -> str:
    """Puts the gateway's reason, such as UNROUTABLE, before the message of a failed call."""
    trailers = cast(Iterable[tuple[str, str]], error.trailing_metadata() or ())
    return f"{dict(trailers).get('rabbitgate-reason', error.code().name)}: {error.details()}"
