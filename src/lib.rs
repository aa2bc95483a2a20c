//! A gRPC gateway in front of RabbitMQ. Each module uses only those above it.

pub mod pb;

pub mod model;

pub mod config;

pub mod telemetry;

pub mod auth;

pub mod broker;

pub mod outbox;

pub mod gateway;

pub mod grpc;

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
