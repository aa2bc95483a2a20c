//! Drives the real `rabbitgate` binary against real brokers. Run it with `scripts/test`.

mod relayed;
mod support;
mod traffic;

mod access;
mod acks;
mod back_pressure;
mod calls;
mod chaos;
mod cli;
mod consume;
mod delays;
mod gaps;
mod grpc;
mod health;
mod isolation;
mod limits;
mod memory;
mod migrating;
mod neighbours;
mod observability;
mod outbox;
mod profiles;
mod publish;
mod publishers;
mod recovery;
mod replicas;
mod retries;
mod rotation;
mod settings;
mod shutdown;
mod sources;
mod topology;
mod trust;
mod typed_settings;
mod workers;
