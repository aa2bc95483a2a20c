//! What an operator can see: listings, metrics, traces and logs.

mod listing;
mod logs;
mod metrics;
mod traces;

/// Rules under which every client may use the names that start with `mine`, and no others.
const ONLY_MINE: &str = r#"
    [[clients]]
    identity = "spiffe://test/*"
    configure = ["mine*"]
    write = ["mine*"]
    read = ["mine*"]
"#;
