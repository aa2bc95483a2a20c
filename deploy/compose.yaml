# RabbitMQ and the gateway on one host, with a development CA. See docs/deployment.md.
name: rabbitgate

x-image: &image
  build: ..
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  rabbitmq:
    image: rabbitmq:4.2-management
    # The node's data is filed under its host name.
    hostname: rabbitmq
    environment:
      RABBITMQ_DEFAULT_USER: rabbitgate
      RABBITMQ_DEFAULT_PASS: &password ${RABBITMQ_PASSWORD:-development}
    volumes:
      - rabbitmq:/var/lib/rabbitmq
    restart: unless-stopped

  certs:
    <<: *image
    entrypoint: [sh, -ec]
    command:
      - |
        cd /etc/rabbitgate/tls
        test -f ca.pem || rabbitgate certs init --dir . --host rabbitgate
        test -f client.pem || rabbitgate certs issue client --dir .
    volumes:
      - tls:/etc/rabbitgate/tls

  rabbitgate:
    <<: *image
    depends_on:
      certs:
        condition: service_completed_successfully
      rabbitmq:
        condition: service_started
    environment:
      RABBITGATE_BROKERS__DEFAULT__PASSWORD: *password
    ports:
      - 127.0.0.1:50051:50051
      - 127.0.0.1:9090:9090
    volumes:
      - ./rabbitgate.toml:/etc/rabbitgate/rabbitgate.toml:ro
      - tls:/etc/rabbitgate/tls:ro
      - data:/var/lib/rabbitgate
    # With the outbox on, the image's own check passes before the broker is up.
    healthcheck:
      test: [CMD, rabbitgate, health, --service, broker]
      start_period: 60s
    # Longer than server.drain_time.
    stop_grace_period: 35s
    restart: unless-stopped

volumes:
  data:
  rabbitmq:
  tls:
