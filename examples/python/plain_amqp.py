"""Publishes or takes one message without the gateway, which adds no envelope to get in the way."""

import argparse
import sys

import pika


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", help="the broker's amqp:// URL")
    parser.add_argument("queue")
    parser.add_argument("body", nargs="?", help="publish this; without it, print a message's id and body")
    args = parser.parse_args()

    with pika.BlockingConnection(pika.URLParameters(args.url)) as connection:
        channel = connection.channel()
        if args.body is not None:
            channel.confirm_delivery()
            channel.basic_publish("", args.queue, args.body.encode(), mandatory=True)
            return
        _, properties, body = channel.basic_get(args.queue, auto_ack=True)
        if properties is None or body is None:
            sys.exit(f"{args.queue} is empty")
        print(properties.message_id, body.decode())


if __name__ == "__main__":
    main()
