"""Sends each body to a queue, or many messages through one stream."""

import argparse
import sys

import grpc

import gateway
from rabbitgate.v1.failure_pb2 import Reason
from rabbitgate.v1.message_pb2 import AmqpMessage
from rabbitgate.v1.publisher_pb2 import PublishRequest, PublishStreamRequest
from rabbitgate.v1.publisher_pb2_grpc import PublisherServiceStub


def publish_each(client: PublisherServiceStub, queue: str, bodies: list[str]) -> None:
    for body in bodies:
        request = PublishRequest(routing_key=queue, message=AmqpMessage(data=body.encode()))
        print(client.Publish(request, timeout=10).message_id)


def publish_stream(client: PublisherServiceStub, queue: str, count: int, size: int) -> None:
    request = PublishRequest(routing_key=queue, message=AmqpMessage(data=b"x" * size))
    batch_size = min(100, 1 + 2**20 // max(size, 1))  # about 1 MiB at most
    batches = (
        PublishStreamRequest(requests=[request] * min(left, batch_size)) for left in range(count, 0, -batch_size)
    )
    confirmed = 0
    for response in client.PublishStream(batches):
        for result in response.results:
            if result.HasField("failure"):
                sys.exit(f"{Reason.Name(result.failure.reason)}: {result.failure.message}")
            confirmed += 1
    print(confirmed, "confirmed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("queue")
    parser.add_argument("bodies", nargs="*")
    parser.add_argument("--count", type=int, help="stream this many messages")
    parser.add_argument("--size", type=int, default=1024, help="bytes in each streamed message")
    args = parser.parse_intermixed_args()

    with gateway.connect() as channel:
        client = PublisherServiceStub(channel)
        try:
            if args.count:
                publish_stream(client, args.queue, args.count, args.size)
            else:
                publish_each(client, args.queue, args.bodies)
        except grpc.RpcError as error:
            sys.exit(gateway.describe(error))


if __name__ == "__main__":
    main()
