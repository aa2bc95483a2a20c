# BUILD_IMAGE needs cargo, a C compiler and CA certificates; RUNTIME_IMAGE a shell and as new a C library.
ARG BUILD_IMAGE=rust:1.100-slim-bookworm
ARG RUNTIME_IMAGE=debian:bookworm-slim

FROM ${BUILD_IMAGE} AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked --bin rabbitgate

FROM ${RUNTIME_IMAGE}
# A new volume takes the owner of the folder that it covers.
RUN install -d -o 10001 -g 10001 /var/lib/rabbitgate /etc/rabbitgate/tls
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /source/target/release/rabbitgate /usr/local/bin/
USER 10001:10001
ENV RABBITGATE_SERVER__LISTEN=0.0.0.0:50051 RABBITGATE_SERVER__ADMIN_LISTEN=0.0.0.0:9090
EXPOSE 50051 9090
HEALTHCHECK --interval=10s --timeout=5s --start-period=10s CMD ["rabbitgate", "health"]
ENTRYPOINT ["rabbitgate"]
CMD ["serve", "--config", "/etc/rabbitgate/rabbitgate.toml"]
