// Sends each body to a queue, or many messages through one stream.

import { Readable } from "node:stream";
import { parseArgs } from "node:util";
import { create } from "@bufbuild/protobuf";
import { createClient } from "@connectrpc/connect";
import { connect, describe, fail } from "./gateway.ts";
import { ReasonSchema } from "./gen/rabbitgate/v1/failure_pb.ts";
import { PublisherService, PublishRequestSchema } from "./gen/rabbitgate/v1/publisher_pb.ts";

const { values, positionals } = parseArgs({
  options: { count: { type: "string" }, size: { type: "string", default: "1024" } },
  allowPositionals: true,
});
const queue = positionals.shift() ?? fail("usage: publisher QUEUE (BODY... | --count N [--size BYTES])");
const client = createClient(PublisherService, connect());

function request(body: Uint8Array) {
  return create(PublishRequestSchema, { routingKey: queue, message: { body: { case: "data", value: body } } });
}

async function publishEach(bodies: string[]) {
  for (const body of bodies) {
    const { messageId } = await client.publish(request(Buffer.from(body)), { timeoutMs: 10_000 });
    console.log(messageId);
  }
}

function* batches(count: number, size: number) {
  const one = request(Buffer.alloc(size, "x"));
  const batchSize = Math.min(100, Math.ceil(2 ** 20 / size)); // about 1 MiB at most
  for (let left = count; left > 0; left -= batchSize) {
    yield { requests: Array.from({ length: Math.min(left, batchSize) }, () => one) };
  }
}

async function publishStream(count: number, size: number) {
  let confirmed = 0;
  for await (const { results } of client.publishStream(Readable.from(batches(count, size)))) {
    for (const { result } of results) {
      if (result.case === "failure") {
        fail(`${ReasonSchema.value[result.value.reason]?.localName}: ${result.value.message}`);
      }
      confirmed++;
    }
  }
  console.log(`${confirmed} confirmed`);
}

try {
  await (values.count ? publishStream(Number(values.count), Number(values.size)) : publishEach(positionals));
} catch (error) {
  fail(describe(error));
}
