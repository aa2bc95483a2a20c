//! Compiles the contract with protox, so that building needs no `protoc`.

use std::{env, error::Error, fs, path::PathBuf};

use prost::Message;

const CONTRACT: [&str; 5] = [
    "health.proto",
    "rabbitgate/v1/consumer.proto",
    "rabbitgate/v1/outbox.proto",
    "rabbitgate/v1/publisher.proto",
    "rabbitgate/v1/topology.proto",
];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo:rerun-if-changed=proto/rabbitgate");
    println!("cargo:rerun-if-changed=src/pb");

    let reflected = protox::compile(CONTRACT, ["proto", "src/pb"])?;
    let out = PathBuf::from(env::var("OUT_DIR")?);
    fs::write(out.join("contract.bin"), reflected.encode_to_vec())?;

    let generate = |files: &[&str], with_server| -> Result<(), Box<dyn Error>> {
        let mut messages = tonic_prost_build::Config::new();
        messages.enable_type_names();
        let builder =
            tonic_prost_build::configure().build_server(with_server).bytes(".").btree_map(".");
        Ok(builder
            .compile_fds_with_config(protox::compile(files, ["proto", "src/pb"])?, messages)?)
    };
    // The gateway's own services are served by `api`, which keeps their messages within budgets.
    generate(&[&CONTRACT[1..], &["internal.proto"]].concat(), false)?;
    generate(&CONTRACT[..1], true)
}
