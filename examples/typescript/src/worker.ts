// Does the jobs in a queue until SIGTERM, or until it has done COUNT of them.

import { setTimeout as sleep } from "node:timers/promises";
import { parseArgs } from "node:util";
import { Code, ConnectError, createClient } from "@connectrpc/connect";
import { connect, describe, fail } from "./gateway.ts";
import { ConsumerService, type Delivery, NackAction, NoticeKind } from "./gen/rabbitgate/v1/consumer_pb.ts";

const PERMANENT = [Code.InvalidArgument, Code.NotFound, Code.PermissionDenied];
const DEADLINE = { timeoutMs: 10_000 };

const { values, positionals } = parseArgs({ options: { quiet: { type: "boolean" } }, allowPositionals: true });
const queue = positionals[0] ?? fail("usage: worker QUEUE [COUNT] [--quiet]");
let left = Number(positionals[1] ?? Infinity);
const client = createClient(ConsumerService, connect());
const stopping = new AbortController();

/** The job. A "slow" body takes two seconds, and a "flaky" one fails its first attempt. */
async function work({ message, attempt, failure }: Delivery) {
  if (failure) throw new Error(failure.message);
  const body = message?.body.case === "data" ? Buffer.from(message.body.value).toString() : "";
  if (body.startsWith("flaky") && attempt === 1) throw new Error("flaky job");
  if (body.startsWith("slow")) {
    console.error("starting a slow job");
    await sleep(2000);
  }
  if (!values.quiet) console.log(body);
}

async function handle(deliveries: Delivery[]) {
  const done: string[] = [];
  const failed: string[] = [];
  for (const delivery of deliveries) {
    try {
      await work(delivery);
      done.push(delivery.ackId);
    } catch (error) {
      console.error(`attempt ${delivery.attempt} failed: ${describe(error)}`);
      failed.push(delivery.ackId);
    }
  }
  if (done.length > 0) await client.ack({ ackIds: done }, DEADLINE);
  left -= done.length;
  if (left <= 0) stopping.abort();
  if (failed.length > 0) await client.nack({ ackIds: failed, action: NackAction.RETRY }, DEADLINE);
}

/** Runs one stream. Whatever is unsettled when it returns goes back to the queue. */
async function consume() {
  const call = new AbortController();
  const request = { source: { case: "queue", value: queue }, options: { prefetch: 256 } } as const;
  let consumerId = "";
  try {
    for await (const { notice, deliveries } of client.consume(request, { signal: call.signal })) {
      // It can change after a broker outage.
      if (notice) consumerId = notice.consumerId;
      if (notice?.kind === NoticeKind.READY) {
        if (stopping.signal.aborted) return;
        console.error(`consuming ${queue}`);
        // After Drain the gateway ends the stream, once what it has sent is settled.
        const drain = () => void client.drain({ consumerId }, DEADLINE).catch(() => call.abort());
        stopping.signal.addEventListener("abort", drain, { signal: call.signal });
      }
      await handle(deliveries);
    }
  } finally {
    call.abort();
  }
}

for (const signal of ["SIGTERM", "SIGINT"]) process.on(signal, () => stopping.abort());
while (!stopping.signal.aborted) {
  try {
    await consume();
  } catch (error) {
    if (PERMANENT.includes(ConnectError.from(error).code)) fail(describe(error));
    console.error(`stream lost: ${describe(error)}`);
    await sleep(1000);
  }
}
