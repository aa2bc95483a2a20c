//! Many lines through one PublishStream: a thread reads and sends, while the command counts
//! results.

use std::thread;

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::sync::CancellationToken;
use tonic::Streaming;

use super::input::{Input, Numbered};
use crate::{
    cli::{
        connection::Connection,
        error::{Error, Exit, Result},
        signals, terminal,
    },
    pb::{self, publish_result, publisher_service_client::PublisherServiceClient},
};

/// Batches that may wait behind the one whose results are awaited. This is what bounds memory.
const WINDOW: usize = 4;

/// What the reader has done with one batch. The lines that are Ok went out as one request.
struct Sent {
    lines: Vec<Numbered<()>>,
    bytes_read: u64,
}

pub async fn publish(
    connection: &Connection,
    input: Input,
    batch_lines: usize,
    parse: impl Fn(&str) -> Result<pb::PublishRequest> + Send + 'static,
) -> Result<()> {
    let stop = signals::stop_requests()?;
    let mut tally = Tally::new(input.size);
    let (requests, outgoing) = mpsc::channel(1);
    let (announcements, mut window) = mpsc::channel(WINDOW);
    // Never joined: it may be waiting on a pipe that stays silent.
    thread::spawn(move || send_batches(input, batch_lines, parse, announcements, requests));
    let mut client = PublisherServiceClient::new(connection.streaming());
    let mut responses = client.publish_stream(ReceiverStream::new(outgoing)).await?.into_inner();
    let outcome = collect_results(&mut window, &mut responses, &mut tally, &stop).await;
    tally.finish(outcome)
}

fn send_batches(
    mut input: Input,
    batch_lines: usize,
    parse: impl Fn(&str) -> Result<pb::PublishRequest>,
    announcements: mpsc::Sender<Result<Sent>>,
    outgoing: mpsc::Sender<pb::PublishStreamRequest>,
) {
    loop {
        let batch = match input.read_batch(batch_lines, &parse) {
            Ok(batch) if batch.is_empty() => return,
            Ok(batch) => batch,
            Err(error) => {
                let _ = announcements.blocking_send(Err(error));
                return;
            }
        };
        let mut requests = Vec::with_capacity(batch.len());
        let lines = batch
            .into_iter()
            .map(|(number, line)| (number, line.map(|request| requests.push(request))))
            .collect();
        // Announced first, so that nothing is ever sent without being accounted for.
        if announcements.blocking_send(Ok(Sent { lines, bytes_read: input.bytes_read })).is_err() {
            return;
        }
        if !requests.is_empty()
            && outgoing.blocking_send(pb::PublishStreamRequest { requests }).is_err()
        {
            return;
        }
    }
}

async fn collect_results(
    window: &mut mpsc::Receiver<Result<Sent>>,
    responses: &mut Streaming<pb::PublishStreamResponse>,
    tally: &mut Tally,
    stop: &CancellationToken,
) -> Result<()> {
    let mut stopping = false;
    loop {
        let announced = tokio::select! {
            biased;
            () = stop.cancelled(), if !stopping => {
                stopping = true;
                window.close();
                continue;
            }
            announced = window.recv() => announced,
        };
        let Some(mut sent) = announced.transpose()? else { break };
        if let Err(error) = apply_results(&mut sent, responses).await {
            return Err(broken_off(&error, tally.last_line, sent, window).await);
        }
        tally.count(sent);
    }
    if stopping {
        return Err(Exit::Interrupted
            .because(format!("stopped; nothing after line {} was sent", tally.last_line)));
    }
    Ok(())
}

async fn apply_results(
    sent: &mut Sent,
    responses: &mut Streaming<pb::PublishStreamResponse>,
) -> Result<()> {
    let awaited: Vec<_> = sent
        .lines
        .iter_mut()
        .map(|(_, outcome)| outcome)
        .filter(|outcome| outcome.is_ok())
        .collect();
    if awaited.is_empty() {
        return Ok(());
    }
    let results = responses.message().await?.unwrap_or_default().results;
    if results.len() != awaited.len() {
        return Err(Exit::OutcomeUnknown.because("the gateway did not answer for every line"));
    }
    for (outcome, result) in awaited.into_iter().zip(results) {
        *outcome = match result.result {
            Some(publish_result::Result::Published(_)) => Ok(()),
            Some(publish_result::Result::Failure(failure)) => Err(failure.into()),
            None => Err(Exit::OutcomeUnknown.because("the gateway gave no result")),
        };
    }
    Ok(())
}

/// Says where to take the file up again.
async fn broken_off(
    cause: &Error,
    answered: u64,
    mut last: Sent,
    window: &mut mpsc::Receiver<Result<Sent>>,
) -> Error {
    window.close();
    while let Some(Ok(later)) = window.recv().await {
        last = later;
    }
    let (first, last) = (answered + 1, last.lines.last().map_or(answered, |(number, _)| *number));
    Exit::OutcomeUnknown.because(format!(
        "{cause}\nlines {first} to {last} may or may not be published; no later line was sent"
    ))
}

struct Tally {
    /// Draws only if standard error is a terminal.
    bar: ProgressBar,
    published: u64,
    failed: u64,
    last_line: u64,
    /// The exit status that the failures call for if no line succeeds.
    failure: Option<Exit>,
}

impl Tally {
    fn new(size: Option<u64>) -> Self {
        let layout = if size.is_some() {
            "{wide_bar} {percent}%  {msg}  {eta} left"
        } else {
            "{spinner} {bytes}  {msg}"
        };
        let style = ProgressStyle::with_template(layout).expect("both layouts are valid");
        let bar =
            ProgressBar::with_draw_target(size, ProgressDrawTarget::stderr()).with_style(style);
        Self { bar, published: 0, failed: 0, last_line: 0, failure: None }
    }

    fn count(&mut self, sent: Sent) {
        for (number, outcome) in sent.lines {
            self.last_line = number;
            let Err(error) = outcome else {
                self.published += 1;
                continue;
            };
            self.failed += 1;
            // Any other status would promise that nothing was sent.
            if self.failure.is_none() || error.exit == Exit::OutcomeUnknown {
                self.failure = Some(error.exit);
            }
            self.bar.suspend(|| terminal::warn(format!("line {number}: {error}")));
        }
        self.bar.set_message(self.summary());
        self.bar.set_position(sent.bytes_read);
    }

    fn summary(&self) -> String {
        format!("{} published, {} failed", self.published, self.failed)
    }

    fn finish(self, outcome: Result<()>) -> Result<()> {
        self.bar.finish_and_clear();
        let printed = terminal::say(self.summary());
        outcome?;
        let Some(failure) = self.failure else { return printed };
        let exit = if self.published == 0 { failure } else { Exit::Incomplete };
        Err(exit.because(format!(
            "{} of {} lines failed",
            self.failed,
            self.failed + self.published
        )))
    }
}
