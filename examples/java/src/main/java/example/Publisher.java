package example;

import static java.util.concurrent.TimeUnit.SECONDS;

import com.google.protobuf.ByteString;
import io.grpc.ManagedChannel;
import io.grpc.StatusException;
import io.grpc.stub.BlockingClientCall;
import io.rabbitgate.v1.AmqpMessage;
import io.rabbitgate.v1.Failure;
import io.rabbitgate.v1.PublishRequest;
import io.rabbitgate.v1.PublishResult;
import io.rabbitgate.v1.PublishStreamRequest;
import io.rabbitgate.v1.PublishStreamResponse;
import io.rabbitgate.v1.PublisherServiceGrpc;
import io.rabbitgate.v1.PublisherServiceGrpc.PublisherServiceBlockingV2Stub;
import java.io.IOException;
import java.util.ArrayList;
import java.util.Collections;
import java.util.List;

/** Sends each body to a queue, or many messages through one stream. */
final class Publisher {
  private static final int BATCHES_IN_FLIGHT = 10;

  private final PublisherServiceBlockingV2Stub client;
  private final String queue;

  private Publisher(ManagedChannel channel, String queue) {
    this.client = PublisherServiceGrpc.newBlockingV2Stub(channel);
    this.queue = queue;
  }

  private PublishRequest request(String body) {
    return PublishRequest.newBuilder()
        .setRoutingKey(queue)
        .setMessage(AmqpMessage.newBuilder().setData(ByteString.copyFromUtf8(body)))
        .build();
  }

  private void publishEach(List<String> bodies) throws StatusException {
    for (String body : bodies) {
      IO.println(client.withDeadlineAfter(10, SECONDS).publish(request(body)).getMessageId());
    }
  }

  private void publishStream(int count, int size) throws InterruptedException, StatusException {
    PublishRequest request = request("x".repeat(size));
    int batchSize = Math.min(100, 1 + (1 << 20) / Math.max(size, 1)); // about 1 MiB at most
    BlockingClientCall<PublishStreamRequest, PublishStreamResponse> stream = client.publishStream();
    int sent = 0;
    int confirmed = 0;
    while (confirmed < count) {
      while (sent < count && sent - confirmed < BATCHES_IN_FLIGHT * batchSize) {
        List<PublishRequest> batch = Collections.nCopies(Math.min(batchSize, count - sent), request);
        stream.write(PublishStreamRequest.newBuilder().addAllRequests(batch).build());
        sent += batch.size();
      }
      for (PublishResult result : stream.read().getResultsList()) {
        if (result.hasFailure()) {
          Failure failure = result.getFailure();
          System.err.println(failure.getReason() + ": " + failure.getMessage());
          System.exit(1);
        }
        confirmed++;
      }
    }
    stream.halfClose();
    IO.println(confirmed + " confirmed");
  }

  private static int takeOption(List<String> arguments, String name, int otherwise) {
    int index = arguments.indexOf(name);
    if (index < 0) {
      return otherwise;
    }
    arguments.remove(index);
    return Integer.parseInt(arguments.remove(index));
  }

  static void main(String[] args) throws InterruptedException, IOException {
    List<String> arguments = new ArrayList<>(List.of(args));
    int count = takeOption(arguments, "--count", 0);
    int size = takeOption(arguments, "--size", 1024);
    if (arguments.isEmpty()) {
      System.err.println("usage: publisher QUEUE (BODY... | --count N [--size BYTES])");
      System.exit(1);
    }
    ManagedChannel channel = Gateway.connect();
    Publisher publisher = new Publisher(channel, arguments.removeFirst());
    try {
      if (count > 0) {
        publisher.publishStream(count, size);
      } else {
        publisher.publishEach(arguments);
      }
    } catch (StatusException error) {
      System.err.println(Gateway.describe(error));
      System.exit(1);
    }
    channel.shutdownNow();
  }
}
