# Each alert stays quiet through ordinary running, then fires.
rule_files: [alerts.yaml]

tests:
  - interval: 1m
    input_series:
      - { series: 'up{job="rabbitgate"}', values: 1x10 0x10 }
    alert_rule_test:
      - { alertname: RabbitgateDown, eval_time: 12m, exp_alerts: [] }
      - alertname: RabbitgateDown
        eval_time: 14m
        exp_alerts:
          - exp_labels: { severity: critical, job: rabbitgate }
            exp_annotations:
              summary: Prometheus cannot reach the gateway.

  - interval: 1m
    input_series:
      - { series: 'rabbitgate_broker_connected{broker="default"}', values: 1x4 0 1x4 0x10 }
      - { series: 'rabbitgate_broker_connected{broker="idle"}', values: 0x30 }
    alert_rule_test:
      - { alertname: RabbitgateBrokerDisconnected, eval_time: 5m, exp_alerts: [] }
      - alertname: RabbitgateBrokerDisconnected
        eval_time: 13m
        exp_alerts:
          - exp_labels: { severity: critical, broker: default }
            exp_annotations:
              summary: The gateway has no connection to its default broker.

  - interval: 1m
    input_series:
      - { series: 'rabbitgate_broker_reconnect_attempts_total{broker="eu"}', values: 0 3x20 4+30x20 }
    alert_rule_test:
      - { alertname: RabbitgateBrokerReconnecting, eval_time: 12m, exp_alerts: [] }
      - alertname: RabbitgateBrokerReconnecting
        eval_time: 35m
        exp_alerts:
          - exp_labels: { severity: warning, broker: eu }
            exp_annotations:
              summary: The link to a broker is down or keeps dropping.

  - interval: 1m
    input_series:
      - { series: 'rabbitgate_broker_blocked{broker="default"}', values: 0x10 1x10 }
    alert_rule_test:
      - { alertname: RabbitgateBrokerAlarm, eval_time: 10m, exp_alerts: [] }
      - alertname: RabbitgateBrokerAlarm
        eval_time: 13m
        exp_alerts:
          - exp_labels: { severity: critical, broker: default }
            exp_annotations:
              summary: A broker has a memory or disk alarm, and takes no publishes.

  - interval: 1m
    input_series:
      - { series: 'rabbitgate_publishes_total{outcome="ok"}', values: 0+100x40 }
      - { series: 'rabbitgate_publishes_total{outcome="unroutable"}', values: 0+1x20 40+20x19 }
    alert_rule_test:
      - { alertname: RabbitgatePublishesFailing, eval_time: 20m, exp_alerts: [] }
      - alertname: RabbitgatePublishesFailing
        eval_time: 35m
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations:
              summary: Over 5% of publishes fail. The outcome label gives the reason.

  - interval: 1m
    input_series:
      - { series: 'rabbitgate_confirm_seconds_bucket{le="0.512"}', values: 0+100x20 2050+50x19 }
      - { series: 'rabbitgate_confirm_seconds_bucket{le="2.048"}', values: 0+100x40 }
      - { series: 'rabbitgate_confirm_seconds_bucket{le="+Inf"}', values: 0+100x40 }
    alert_rule_test:
      - { alertname: RabbitgateConfirmsSlow, eval_time: 20m, exp_alerts: [] }
      - alertname: RabbitgateConfirmsSlow
        eval_time: 38m
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations:
              summary: The slowest 1% of confirms take over a second.

  - interval: 1m
    input_series:
      - { series: 'rabbitgate_outbox_oldest_age_seconds', values: 0+60x10 }
    alert_rule_test:
      - { alertname: RabbitgateOutboxStalled, eval_time: 5m, exp_alerts: [] }
      - alertname: RabbitgateOutboxStalled
        eval_time: 8m
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations:
              summary: A STORED message has waited over five minutes for the broker.

  - interval: 1m
    input_series:
      - { series: 'rabbitgate_outbox_parked_messages', values: 0x10 2x10 }
    alert_rule_test:
      - { alertname: RabbitgateOutboxParked, eval_time: 10m, exp_alerts: [] }
      - alertname: RabbitgateOutboxParked
        eval_time: 12m
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations:
              summary: The broker refused STORED messages. See rabbitgate outbox --help.

  - interval: 1m
    input_series:
      - { series: 'rabbitgate_delayed_parked_total', values: 4x10 5x10 }
    alert_rule_test:
      - { alertname: RabbitgateDelayedParked, eval_time: 10m, exp_alerts: [] }
      - alertname: RabbitgateDelayedParked
        eval_time: 12m
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations:
              summary: Delayed or retried messages went to the queue rabbitgate.parked.

  - interval: 1m
    input_series:
      - { series: 'rabbitgate_buffered_dropped_total', values: 4x10 5x10 }
    alert_rule_test:
      - { alertname: RabbitgateBufferedDropped, eval_time: 10m, exp_alerts: [] }
      - alertname: RabbitgateBufferedDropped
        eval_time: 12m
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations:
              summary: BUFFERED messages were lost. The log says why.

  - interval: 1m
    input_series:
      - { series: 'rabbitgate_reload_failures_total', values: 0x10 1x10 }
    alert_rule_test:
      - { alertname: RabbitgateReloadFailed, eval_time: 10m, exp_alerts: [] }
      - alertname: RabbitgateReloadFailed
        eval_time: 12m
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations:
              summary: A changed file is unusable. The old one is in use, until a restart.

  # A certificate that lives a year fires a week before its end.
  - interval: 1m
    input_series:
      - { series: 'rabbitgate_certificate_start_timestamp_seconds{certificate="server"}', values: -30930600x20 }
      - { series: 'rabbitgate_certificate_expiry_timestamp_seconds{certificate="server"}', values: 605400x20 }
    alert_rule_test:
      - { alertname: RabbitgateCertificateExpiring, eval_time: 9m, exp_alerts: [] }
      - alertname: RabbitgateCertificateExpiring
        eval_time: 12m
        exp_alerts:
          - exp_labels: { severity: warning, certificate: server }
            exp_annotations:
              summary: A certificate has under a week, and under a fifth of its lifetime, left.

  # One that lives a day fires only in its last 4.8 hours.
  - interval: 1m
    input_series:
      - { series: 'rabbitgate_certificate_start_timestamp_seconds{certificate="server"}', values: 0x1200 }
      - { series: 'rabbitgate_certificate_expiry_timestamp_seconds{certificate="server"}', values: 86400x1200 }
    alert_rule_test:
      - { alertname: RabbitgateCertificateExpiring, eval_time: 19h, exp_alerts: [] }
      - alertname: RabbitgateCertificateExpiring
        eval_time: 19h30m
        exp_alerts:
          - exp_labels: { severity: warning, certificate: server }
            exp_annotations:
              summary: A certificate has under a week, and under a fifth of its lifetime, left.

  - interval: 1m
    input_series:
      - { series: 'rabbitgate_stalled_publish_channels', values: 0x4 1 0x4 1x10 }
    alert_rule_test:
      - { alertname: RabbitgatePublishingStalled, eval_time: 6m, exp_alerts: [] }
      - alertname: RabbitgatePublishingStalled
        eval_time: 14m
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations:
              summary: A queue has stopped confirming. The log names the identity and the exchange.

  - interval: 1m
    input_series:
      - { series: 'rabbitgate_outbox_damage_total', values: 0x10 1x10 }
    alert_rule_test:
      - { alertname: RabbitgateOutboxDamaged, eval_time: 10m, exp_alerts: [] }
      - alertname: RabbitgateOutboxDamaged
        eval_time: 12m
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations:
              summary: The outbox is damaged, and STORED messages may be lost. The log names the file.

  # Damage that was found before the first scrape.
  - interval: 1m
    input_series:
      - { series: 'rabbitgate_outbox_damage_total', values: 1x10 }
    alert_rule_test:
      - alertname: RabbitgateOutboxDamaged
        eval_time: 5m
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations:
              summary: The outbox is damaged, and STORED messages may be lost. The log names the file.

  - interval: 1m
    input_series:
      - { series: 'rabbitgate_set_aside_failures_total', values: 4x10 5x10 }
    alert_rule_test:
      - { alertname: RabbitgateSetAsideFailing, eval_time: 10m, exp_alerts: [] }
      - alertname: RabbitgateSetAsideFailing
        eval_time: 12m
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations:
              summary: A job cannot reach its dead-letter queue, and stays queued. The log says why.

  - interval: 1m
    input_series:
      - { series: 'rabbitgate_log_lines_dropped_total', values: 4x10 90x10 }
    alert_rule_test:
      - { alertname: RabbitgateLogLinesDropped, eval_time: 10m, exp_alerts: [] }
      - alertname: RabbitgateLogLinesDropped
        eval_time: 12m
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations:
              summary: Standard error is read too slowly, so log lines were lost.

  - interval: 1m
    input_series:
      - { series: 'rabbitgate_crl_next_update_timestamp_seconds', values: 600x20 }
    alert_rule_test:
      - { alertname: RabbitgateRevocationListOverdue, eval_time: 9m, exp_alerts: [] }
      - alertname: RabbitgateRevocationListOverdue
        eval_time: 12m
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations:
              summary: A revocation list is past its next update, so later revocations are unknown.
