//! The flags that say where the gateway is, and who is calling.

use std::{path::PathBuf, time::Duration};

use clap::Args;

use super::Address;
use crate::cli::values;

#[derive(Args)]
#[command(next_help_heading = "Connection")]
pub struct Gateway {
    /// The gateway's mTLS port
    #[arg(
        long,
        global = true,
        env = "RABBITGATE_ADDRESS",
        default_value = "localhost:50051",
        value_name = "HOST:PORT"
    )]
    pub(super) address: Address,
    /// The CA of the gateway's certificate. Without it, the system's roots
    #[arg(long, global = true, env = "RABBITGATE_CA", value_name = "FILE")]
    pub(super) ca: Option<PathBuf>,
    /// The client's certificate, followed by any intermediates
    #[arg(long, global = true, env = "RABBITGATE_CERT", value_name = "FILE")]
    pub(super) cert: Option<PathBuf>,
    /// The client's private key
    #[arg(long, global = true, env = "RABBITGATE_KEY", value_name = "FILE")]
    pub(super) key: Option<PathBuf>,
    /// The name in the gateway's certificate, if it is not the address's host
    #[arg(long, global = true, value_name = "NAME")]
    pub(super) server_name: Option<String>,
    /// The deadline of each call that is not a stream
    #[arg(long, global = true, default_value = "30s", value_parser = values::duration, value_name = "DURATION")]
    pub(super) timeout: Duration,
}
