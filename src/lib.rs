//! A gRPC gateway in front of RabbitMQ. Each module uses only those above it.

pub mod pb;

pub mod model;

pub mod config;

pub mod telemetry;

pub mod auth;

pub mod quota;

pub mod call;

pub mod shutdown;

pub mod broker;

pub mod outbox;

pub mod topology;

pub mod publish;

pub mod delay;

pub mod replicas;

pub mod consume;

pub mod api;

pub mod app;

pub mod cli;

/// Property tests take the same cases on every run; `PROPTEST_RNG_SEED` picks others.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};

    let config = Config { cases, failure_persistence: None, ..Config::default() };
    match config.rng_seed {
        RngSeed::Random => Config { rng_seed: RngSeed::Fixed(5672), ..config },
        RngSeed::Fixed(_) => config,
    }
}
