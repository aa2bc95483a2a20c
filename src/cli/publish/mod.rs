//! `publish`.

mod bulk;
mod failed;
mod input;
mod tally;
mod template;

use std::path::{Path, PathBuf};

use clap::{ArgGroup, Args};
use serde::de::IgnoredAny;

pub use self::template::Template;
use self::{failed::FailedLines, input::Input};
use super::{
    connection::Gateway,
    error::{Error, Exit, Result},
    record::{FieldNames, Record},
    safe_text::safe_line,
    terminal,
};
use crate::pb::{self, amqp_message::Body, publisher_service_client::PublisherServiceClient};

#[derive(Args)]
#[command(group = ArgGroup::new("bulk").args(["jsonl", "records"]), after_help = "\
Examples:
  rabbitgate publish --queue orders hello
  rabbitgate publish --exchange events --routing-key order.paid --file order.json -H region=eu
  rabbitgate publish --queue orders --jsonl --file orders.jsonl
  rabbitgate publish --queue orders --records --file saved.jsonl --failed again.jsonl")]
pub struct Publish {
    /// The body, as text. Without it or --file, standard input
    #[arg(conflicts_with_all = ["file", "bulk"])]
    body: Option<String>,
    /// Read the body, or the lines, from this file. "-" is standard input
    #[arg(short, long)]
    file: Option<PathBuf>,
    /// Publish each line of the input as a JSON body
    #[arg(long)]
    jsonl: bool,
    /// Publish each line of the input as a whole message, as `consume --format jsonl` writes it
    #[arg(long)]
    records: bool,
    /// The records call FIELD by this NAME. Repeatable
    #[arg(long = "rename", value_name = "FIELD=NAME")]
    renames: Vec<String>,
    /// Add the lines that are not published to this file [default: a new rabbitgate-failed-*.jsonl]
    #[arg(long, value_name = "FILE", requires = "bulk")]
    failed: Option<PathBuf>,
    /// Most lines in one request
    #[arg(long, default_value_t = 500, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    batch: u16,
    /// The gateway does not publish again what it recently published under this key
    #[arg(long, value_name = "KEY", conflicts_with = "bulk")]
    idempotency_key: Option<String>,
    #[command(flatten)]
    template: Template,
    #[command(flatten)]
    gateway: Gateway,
}

impl Publish {
    pub async fn run(self) -> Result<()> {
        if !self.records && !self.renames.is_empty() {
            return Err(Exit::Usage.because("--rename needs --records"));
        }
        if !self.records {
            self.template.check_has_target()?;
        }
        if self.jsonl || self.records {
            self.publish_lines().await
        } else {
            self.publish_one().await
        }
    }

    async fn publish_one(self) -> Result<()> {
        let body = match self.body {
            Some(text) => Body::Text(text),
            None => Body::Data(Input::open(self.file.as_deref())?.read_whole()?.into()),
        };
        let mut request = self.template.request(body, Record::default());
        request.idempotency_key = self.idempotency_key.unwrap_or_default();
        let connection = self.gateway.connect().await?;
        let response =
            PublisherServiceClient::new(connection.unary()).publish(request).await?.into_inner();
        if response.duplicate {
            terminal::warn("already published under this idempotency key");
        }
        if response.failed_over {
            terminal::warn("the publisher's failover destination took the message");
        }
        terminal::say(response.message_id)
    }

    async fn publish_lines(self) -> Result<()> {
        let names = if self.records { Some(FieldNames::new(&self.renames)?) } else { None };
        let input = Input::open(self.file.as_deref())?;
        let real = |path: &Path| path.canonicalize().ok();
        let read = real(self.file.as_deref().unwrap_or("/dev/stdin".as_ref()))
            .filter(|path| path.is_file());
        if read.is_some() && self.failed.as_deref().and_then(real) == read {
            return Err(Exit::Usage.because("--failed and the input are the same file"));
        }
        let (template, failed) = (self.template, FailedLines::new(self.failed.as_deref())?);
        bulk::publish(&self.gateway, input, failed, self.batch.into(), move |line| {
            request(line, &template, names.as_ref())
        })
        .await
    }
}

/// A line is a record if there are names for its fields, and otherwise a body.
fn request(
    line: &str,
    template: &Template,
    names: Option<&FieldNames>,
) -> Result<pb::PublishRequest> {
    let Some(names) = names else {
        serde_json::from_str::<IgnoredAny>(line).map_err(bad_json)?;
        return Ok(template.request(Body::Json(line.to_owned()), Record::default()));
    };
    let mut record = Record::parse(line, names).map_err(bad_json)?;
    Ok(template.request(Body::Data(record.take_body()?), record))
}

fn bad_json(error: serde_json::Error) -> Error {
    // The parser saw one line, so its line number would contradict the file's.
    let fault = error.to_string().replace(" at line 1 column ", " at column ");
    let expected = if error.is_data() { "a record" } else { "JSON" };
    Exit::Data.because(format!("not {expected}: {}", safe_line(&fault)))
}
