//! Deliveries on standard output.

use std::mem;

use clap::{Args, ValueEnum};
use tokio::io::{AsyncWriteExt, Stdout};

use super::{Sink, Taken};
use crate::{
    cli::{
        error::{Exit, Result},
        record::{FieldNames, Record, body_bytes},
        terminal,
    },
    pb,
};

#[derive(Args)]
pub struct Options {
    /// text: each body and a newline. raw: bodies alone. jsonl: whole messages as records
    #[arg(long, value_enum, ignore_case = true, default_value = "text")]
    format: Format,
    /// In records, write the body as body_base64. A body that is not UTF-8 needs it
    #[arg(long)]
    base64: bool,
    /// In records, call FIELD by this NAME. Repeatable
    #[arg(long = "rename", value_name = "FIELD=NAME")]
    renames: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Format {
    Text,
    Raw,
    Jsonl,
}

pub struct Output {
    format: Format,
    base64: bool,
    names: FieldNames,
    unwritten: Vec<u8>,
    stdout: Stdout,
}

impl Output {
    pub fn new(options: &Options) -> Result<Self> {
        let Options { format, base64, ref renames } = *options;
        if format != Format::Jsonl && (base64 || !renames.is_empty()) {
            return Err(Exit::Usage.because("--base64 and --rename need --format jsonl"));
        }
        Ok(Self {
            format,
            base64,
            names: FieldNames::new(renames)?,
            unwritten: Vec::new(),
            stdout: tokio::io::stdout(),
        })
    }

    /// Fails, adding nothing, for a message that cannot be written whole.
    fn add(&mut self, mut delivery: pb::Delivery) -> Result<()> {
        if let Some(failure) = delivery.failure.take() {
            return Err(failure.into());
        }
        if self.format == Format::Jsonl {
            self.unwritten.extend(Record::of_delivery(delivery, self.base64)?.line(&self.names));
            return Ok(());
        }
        self.unwritten.extend_from_slice(&body_bytes(delivery.message.unwrap_or_default().body));
        if self.format == Format::Text {
            self.unwritten.push(b'\n');
        }
        Ok(())
    }

    async fn flush(&mut self) -> Result<()> {
        let bytes = terminal::for_stdout(mem::take(&mut self.unwritten));
        self.stdout.write_all(&bytes).await.map_err(terminal::stdout_failure)?;
        self.stdout.flush().await.map_err(terminal::stdout_failure)
    }
}

impl Sink for Output {
    async fn take(&mut self, deliveries: Vec<pb::Delivery>) -> Taken {
        let mut ack_ids = Vec::with_capacity(deliveries.len());
        let added = deliveries.into_iter().try_for_each(|mut delivery| {
            let ack_id = mem::take(&mut delivery.ack_id);
            self.add(delivery).map(|()| ack_ids.push(ack_id))
        });
        match self.flush().await {
            Ok(()) => Taken { ack_ids, error: added.err() },
            Err(error) => Taken { ack_ids: Vec::new(), error: Some(error) },
        }
    }
}
