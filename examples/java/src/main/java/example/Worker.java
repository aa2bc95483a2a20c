package example;

import static java.util.concurrent.TimeUnit.SECONDS;

import io.grpc.ManagedChannel;
import io.grpc.Status;
import io.grpc.StatusException;
import io.grpc.stub.BlockingClientCall;
import io.rabbitgate.v1.AckRequest;
import io.rabbitgate.v1.ConsumeOptions;
import io.rabbitgate.v1.ConsumeRequest;
import io.rabbitgate.v1.ConsumeResponse;
import io.rabbitgate.v1.ConsumerServiceGrpc;
import io.rabbitgate.v1.ConsumerServiceGrpc.ConsumerServiceBlockingV2Stub;
import io.rabbitgate.v1.Delivery;
import io.rabbitgate.v1.DrainRequest;
import io.rabbitgate.v1.NackAction;
import io.rabbitgate.v1.NackRequest;
import io.rabbitgate.v1.NoticeKind;
import java.io.IOException;
import java.util.ArrayList;
import java.util.List;
import java.util.Set;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.atomic.AtomicReference;

/** Does the jobs in a queue until SIGTERM, or until it has done COUNT of them. */
final class Worker {
  private static final Set<Status.Code> PERMANENT =
      Set.of(Status.Code.INVALID_ARGUMENT, Status.Code.NOT_FOUND, Status.Code.PERMISSION_DENIED);

  private final CompletableFuture<Void> stopping = new CompletableFuture<>();
  private final ConsumerServiceBlockingV2Stub client;
  private final String queue;
  private final boolean quiet;
  private long left;

  private Worker(ManagedChannel channel, String queue, long count, boolean quiet) {
    this.client = ConsumerServiceGrpc.newBlockingV2Stub(channel);
    this.queue = queue;
    this.left = count;
    this.quiet = quiet;
  }

  /** The job. A "slow" body takes two seconds, and a "flaky" one fails its first attempt. */
  private void work(Delivery delivery) throws InterruptedException {
    if (delivery.hasFailure()) {
      throw new IllegalArgumentException(delivery.getFailure().getMessage());
    }
    String body = delivery.getMessage().getData().toStringUtf8();
    if (body.startsWith("flaky") && delivery.getAttempt() == 1) {
      throw new IllegalStateException("flaky job");
    }
    if (body.startsWith("slow")) {
      System.err.println("starting a slow job");
      SECONDS.sleep(2);
    }
    if (!quiet) {
      IO.println(body);
    }
  }

  private void handle(List<Delivery> deliveries) throws InterruptedException, StatusException {
    AckRequest.Builder done = AckRequest.newBuilder();
    NackRequest.Builder failed = NackRequest.newBuilder().setAction(NackAction.NACK_ACTION_RETRY);
    for (Delivery delivery : deliveries) {
      try {
        work(delivery);
        done.addAckIds(delivery.getAckId());
      } catch (RuntimeException error) {
        System.err.println("attempt " + delivery.getAttempt() + " failed: " + error.getMessage());
        failed.addAckIds(delivery.getAckId());
      }
    }
    if (done.getAckIdsCount() > 0) {
      client.withDeadlineAfter(10, SECONDS).ack(done.build());
    }
    left -= done.getAckIdsCount();
    if (left <= 0) {
      stopping.complete(null);
    }
    if (failed.getAckIdsCount() > 0) {
      client.withDeadlineAfter(10, SECONDS).nack(failed.build());
    }
  }

  /** Asks the gateway to end the stream once what it has sent is settled. */
  private void drain(String consumerId, BlockingClientCall<?, ?> stream) {
    try {
      client.withDeadlineAfter(10, SECONDS).drain(DrainRequest.newBuilder().setConsumerId(consumerId).build());
    } catch (StatusException error) {
      stream.cancel("could not drain", error);
    }
  }

  /** Runs one stream. Whatever is unsettled when it returns goes back to the queue. */
  private void consume() throws InterruptedException, StatusException {
    ConsumeOptions options = ConsumeOptions.newBuilder().setPrefetch(256).build();
    BlockingClientCall<?, ConsumeResponse> stream =
        client.consume(ConsumeRequest.newBuilder().setQueue(queue).setOptions(options).build());
    AtomicReference<String> consumerId = new AtomicReference<>();
    CompletableFuture<Void> ready = new CompletableFuture<>();
    CompletableFuture<Void> draining = ready.runAfterBoth(stopping, () -> drain(consumerId.get(), stream));
    try {
      for (ConsumeResponse response = stream.read(); response != null; response = stream.read()) {
        if (response.hasNotice()) {
          // It can change after a broker outage.
          consumerId.set(response.getNotice().getConsumerId());
        }
        if (response.getNotice().getKind() == NoticeKind.NOTICE_KIND_READY) {
          System.err.println("consuming " + queue);
          ready.complete(null);
        }
        handle(response.getDeliveriesList());
      }
    } finally {
      draining.cancel(false);
      stream.cancel("the worker left", null);
    }
  }

  /** Returns the exit status. */
  private int run() throws InterruptedException {
    while (!stopping.isDone()) {
      try {
        consume();
      } catch (StatusException error) {
        if (PERMANENT.contains(error.getStatus().getCode())) {
          System.err.println(Gateway.describe(error));
          return 1;
        }
        System.err.println("stream lost: " + Gateway.describe(error));
        SECONDS.sleep(1);
      }
    }
    return 0;
  }

  static void main(String[] args) throws InterruptedException, IOException {
    List<String> arguments = new ArrayList<>(List.of(args));
    boolean quiet = arguments.remove("--quiet");
    if (arguments.isEmpty()) {
      System.err.println("usage: worker QUEUE [COUNT] [--quiet]");
      System.exit(1);
    }
    long count = arguments.size() > 1 ? Long.parseLong(arguments.get(1)) : Long.MAX_VALUE;
    Worker worker = new Worker(Gateway.connect(), arguments.getFirst(), count, quiet);

    // The hook holds the JVM open during the drain, then replaces SIGTERM's exit status with ours.
    CompletableFuture<Integer> finished = new CompletableFuture<>();
    Runnable drainAndExit =
        () -> {
          worker.stopping.complete(null);
          Runtime.getRuntime().halt(finished.join());
        };
    Runtime.getRuntime().addShutdownHook(new Thread(drainAndExit));
    int status = 1;
    try {
      status = worker.run();
    } finally {
      finished.complete(status);
    }
  }
}
