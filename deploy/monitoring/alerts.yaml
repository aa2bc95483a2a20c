groups:
  - name: rabbitgate
    rules:
      - alert: RabbitgateDown
        expr: up{job="rabbitgate"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: Prometheus cannot reach the gateway.

      # Other profiles close their connections when idle.
      - alert: RabbitgateBrokerDisconnected
        expr: rabbitgate_broker_connected{broker="default"} == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: The gateway has no connection to its default broker.

      - alert: RabbitgateBrokerReconnecting
        expr: rate(rabbitgate_broker_reconnect_attempts_total[5m]) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: The link to a broker is down or keeps dropping.

      - alert: RabbitgateBrokerAlarm
        expr: rabbitgate_broker_blocked == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: A broker has a memory or disk alarm, and takes no publishes.

      - alert: RabbitgatePublishesFailing
        expr: |
          sum without (outcome) (rate(rabbitgate_publishes_total{outcome!="ok"}[5m]))
            / sum without (outcome) (rate(rabbitgate_publishes_total[5m])) > 0.05
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Over 5% of publishes fail. The outcome label gives the reason.

      - alert: RabbitgateConfirmsSlow
        expr: histogram_quantile(0.99, rate(rabbitgate_confirm_seconds_bucket[5m])) > 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: The slowest 1% of confirms take over a second.

      - alert: RabbitgateOutboxStalled
        expr: rabbitgate_outbox_oldest_age_seconds > 300
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: A STORED message has waited over five minutes for the broker.

      - alert: RabbitgateOutboxParked
        expr: rabbitgate_outbox_parked_messages > 0
        labels: { severity: warning }
        annotations:
          summary: The broker refused STORED messages. See rabbitgate outbox --help.

      - alert: RabbitgateDelayedParked
        expr: increase(rabbitgate_delayed_parked_total[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: Delayed or retried messages went to the queue rabbitgate.parked.

      - alert: RabbitgateBufferedDropped
        expr: increase(rabbitgate_buffered_dropped_total[15m]) > 0
        labels: { severity: critical }
        annotations:
          summary: BUFFERED messages were lost. The log says why.

      - alert: RabbitgateReloadFailed
        expr: increase(rabbitgate_reload_failures_total[1h]) > 0
        labels: { severity: warning }
        annotations:
          summary: A changed file is unusable. The old one is in use, until a restart.

      # The second test keeps short-lived certificates quiet for as long as they are renewed.
      - alert: RabbitgateCertificateExpiring
        expr: |
          rabbitgate_certificate_expiry_timestamp_seconds - time() < 7 * 86400
          and
          rabbitgate_certificate_expiry_timestamp_seconds - time()
            < (rabbitgate_certificate_expiry_timestamp_seconds - rabbitgate_certificate_start_timestamp_seconds) / 5
        labels: { severity: warning }
        annotations:
          summary: A certificate has under a week, and under a fifth of its lifetime, left.

      - alert: RabbitgatePublishingStalled
        expr: rabbitgate_stalled_publish_channels > 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: A queue has stopped confirming. The log names the identity and the exchange.

      # Damage is mostly found at start, before the first scrape, where increase() would miss it.
      - alert: RabbitgateOutboxDamaged
        expr: rabbitgate_outbox_damage_total > 0
        labels: { severity: critical }
        annotations:
          summary: The outbox is damaged, and STORED messages may be lost. The log names the file.

      - alert: RabbitgateSetAsideFailing
        expr: increase(rabbitgate_set_aside_failures_total[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: A job cannot reach its dead-letter queue, and stays queued. The log says why.

      - alert: RabbitgateLogLinesDropped
        expr: increase(rabbitgate_log_lines_dropped_total[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: Standard error is read too slowly, so log lines were lost.

      - alert: RabbitgateRevocationListOverdue
        expr: time() - rabbitgate_crl_next_update_timestamp_seconds > 0
        labels: { severity: warning }
        annotations:
          summary: A revocation list is past its next update, so later revocations are unknown.
