//! Long runs, for `scripts/test --chaos`.
//!
//! CHAOS_MESSAGES (1,000,000) and CHAOS_FAULTS (50) set their size. CHAOS_SEED repeats a run's
//! faults, though not what each one interrupts.

mod faults;
mod flatness;
mod run;

use std::env;

const QUEUES: [&str; 2] = ["orders", "invoices"];

fn setting(name: &str, default: usize) -> usize {
    let Ok(text) = env::var(name) else { return default };
    text.parse().unwrap_or_else(|_| panic!("{name} is {text:?}, which is not a whole number"))
}

fn messages() -> usize {
    setting("CHAOS_MESSAGES", 1_000_000)
}
