package example;

import io.grpc.ChannelCredentials;
import io.grpc.Grpc;
import io.grpc.ManagedChannel;
import io.grpc.Metadata;
import io.grpc.Status;
import io.grpc.TlsChannelCredentials;
import java.io.File;
import java.io.IOException;
import java.util.Objects;

/** Connects to rabbitgate and explains its failures. */
final class Gateway {
  private static final Metadata.Key<String> REASON =
      Metadata.Key.of("rabbitgate-reason", Metadata.ASCII_STRING_MARSHALLER);

  private Gateway() {}

  /** Makes a mutual TLS channel from the RABBITGATE_* variables. The key must be PKCS#8. */
  static ManagedChannel connect() throws IOException {
    ChannelCredentials credentials =
        TlsChannelCredentials.newBuilder()
            .trustManager(file("RABBITGATE_CA"))
            .keyManager(file("RABBITGATE_CERT"), file("RABBITGATE_KEY"))
            .build();
    String address = System.getenv().getOrDefault("RABBITGATE_ADDRESS", "localhost:50051");
    return Grpc.newChannelBuilder(address, credentials).build();
  }

  /** Puts the gateway's reason, such as UNROUTABLE, before the message of a failed call. */
  static String describe(Throwable error) {
    Metadata trailers = Status.trailersFromThrowable(error);
    if (trailers == null || !trailers.containsKey(REASON)) {
      return error.getMessage();
    }
    return trailers.get(REASON) + ": " + Status.fromThrowable(error).getDescription();
  }

  private static File file(String variable) {
    return new File(Objects.requireNonNull(System.getenv(variable), variable + " is not set"));
  }
}
