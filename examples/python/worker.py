"""Does the jobs in a queue until SIGTERM, or until it has done COUNT of them."""

import argparse
import math
import signal
import sys
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

import grpc

import gateway
from rabbitgate.v1 import consumer_pb2 as pb
from rabbitgate.v1.consumer_pb2_grpc import ConsumerServiceStub

PERMANENT = {grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.NOT_FOUND, grpc.StatusCode.PERMISSION_DENIED}


@dataclass
class Worker:
    client: ConsumerServiceStub
    queue: str
    left: float
    quiet: bool
    consumer_id: str = ""
    stopping: threading.Event = field(default_factory=threading.Event)

    def work(self, delivery: pb.Delivery) -> None:
        """The job. A "slow" body takes two seconds, and a "flaky" one fails its first attempt."""
        if delivery.HasField("failure"):
            raise ValueError(delivery.failure.message)
        body = delivery.message.data
        if body.startswith(b"flaky") and delivery.attempt == 1:
            raise RuntimeError("flaky job")
        if body.startswith(b"slow"):
            print("starting a slow job", file=sys.stderr)
            time.sleep(2)
        if not self.quiet:
            print(body.decode(errors="replace"), flush=True)

    def handle(self, deliveries: Iterable[pb.Delivery]) -> None:
        done, failed = [], []
        for delivery in deliveries:
            try:
                self.work(delivery)
                done.append(delivery.ack_id)
            except Exception as error:
                print(f"attempt {delivery.attempt} failed: {error}", file=sys.stderr)
                failed.append(delivery.ack_id)
        if done:
            self.client.Ack(pb.AckRequest(ack_ids=done), timeout=10)
        self.left -= len(done)
        if self.left <= 0:
            self.stopping.set()
        if failed:
            self.client.Nack(pb.NackRequest(ack_ids=failed, action=pb.NACK_ACTION_RETRY), timeout=10)

    def drain_when_stopping(self, stream: grpc.RpcContext) -> None:
        """Asks the gateway to end the stream once what it has sent is settled."""
        while stream.is_active():
            if self.stopping.wait(timeout=1):
                try:
                    self.client.Drain(pb.DrainRequest(consumer_id=self.consumer_id), timeout=10)
                except grpc.RpcError:
                    stream.cancel()
                return

    def consume(self) -> None:
        """Runs one stream. Whatever is unsettled when it returns goes back to the queue."""
        stream = self.client.Consume(pb.ConsumeRequest(queue=self.queue, options=pb.ConsumeOptions(prefetch=256)))
        try:
            for response in stream:
                if response.HasField("notice"):
                    # It can change after a broker outage.
                    self.consumer_id = response.notice.consumer_id
                if response.notice.kind == pb.NOTICE_KIND_READY:
                    print("consuming", self.queue, file=sys.stderr)
                    threading.Thread(target=self.drain_when_stopping, args=(stream,)).start()
                self.handle(response.deliveries)
        finally:
            stream.cancel()

    def run(self) -> None:
        while not self.stopping.is_set():
            try:
                self.consume()
            except grpc.RpcError as error:
                if error.code() in PERMANENT:
                    sys.exit(gateway.describe(error))
                print("stream lost:", gateway.describe(error), file=sys.stderr)
                time.sleep(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("queue")
    parser.add_argument("count", nargs="?", type=int, default=math.inf)
    parser.add_argument("--quiet", action="store_true", help="do not print the bodies")
    args = parser.parse_intermixed_args()

    with gateway.connect() as channel:
        worker = Worker(ConsumerServiceStub(channel), args.queue, args.count, args.quiet)
        for stop_signal in (signal.SIGTERM, signal.SIGINT):
            signal.signal(stop_signal, lambda *_: worker.stopping.set())
        worker.run()


if __name__ == "__main__":
    main()
