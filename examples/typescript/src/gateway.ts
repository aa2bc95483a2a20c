// Connects to rabbitgate and explains its failures.

import { readFileSync } from "node:fs";
import { ConnectError, type Transport } from "@connectrpc/connect";
import { createGrpcTransport } from "@connectrpc/connect-node";

export function fail(message: string): never {
  console.error(message);
  process.exit(1);
}

/** Makes a mutual TLS transport from the RABBITGATE_* variables. */
export function connect(): Transport {
  const file = (variable: string) => readFileSync(process.env[variable] ?? fail(`${variable} is not set`));
  return createGrpcTransport({
    baseUrl: `https://${process.env.RABBITGATE_ADDRESS ?? "localhost:50051"}`,
    nodeOptions: { ca: file("RABBITGATE_CA"), cert: file("RABBITGATE_CERT"), key: file("RABBITGATE_KEY") },
  });
}

/** Puts the gateway's reason, such as UNROUTABLE, before the message of a failed call. */
export function describe(error: unknown): string {
  const { metadata, rawMessage } = ConnectError.from(error);
  const reason = metadata.get("rabbitgate-reason");
  return reason ? `${reason}: ${rawMessage}` : rawMessage;
}
