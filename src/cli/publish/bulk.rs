//! Many lines through one PublishStream. A thread reads ahead, and each line that was read ends up
//! either published or in the file of failed lines.

use std::{collections::VecDeque, thread, time::Duration};

use tokio::{sync::mpsc, time::timeout};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tokio_util::sync::CancellationToken;

use super::{
    failed::FailedLines,
    input::{Input, Line},
    tally::Tally,
};
use crate::{
    cli::{
        connection::Gateway,
        error::{Error, Exit, Result},
        signals,
    },
    pb::{self, publish_result, publisher_service_client::PublisherServiceClient},
};

/// Batches that await their results. This is what bounds memory.
const WINDOW: usize = 5;
/// Once publishing has stopped, a pipe is read until it ends or is silent for this long.
const PIPE_SILENCE: Duration = Duration::from_secs(1);

struct Batch<T> {
    lines: Vec<Line<T>>,
    /// The input is not JSON Lines, and the first line's error says so.
    is_document: bool,
    bytes_read: u64,
}

struct Bulk {
    unsent: mpsc::Receiver<Result<Batch<pb::PublishRequest>>>,
    /// In each, the lines that are Ok went out as one request.
    sent: VecDeque<Batch<()>>,
    failed: FailedLines,
    tally: Tally,
}

pub async fn publish(
    gateway: &Gateway,
    mut input: Input,
    failed: FailedLines,
    batch_lines: usize,
    parse: impl Fn(&str) -> Result<pb::PublishRequest> + Send + 'static,
) -> Result<()> {
    let (stop, size) = (signals::stop_requests()?, input.size);
    let (batches, unsent) = mpsc::channel(1);
    // Never joined: it may be waiting on a pipe that stays silent.
    thread::spawn(move || {
        loop {
            let lines = input.read_batch(batch_lines, &parse);
            let (is_end, is_error) = (lines.as_ref().is_ok_and(Vec::is_empty), lines.is_err());
            let (is_document, bytes_read) = (input.is_one_document, input.bytes_read);
            let batch = lines.map(|lines| Batch { lines, is_document, bytes_read });
            if is_end || batches.blocking_send(batch).is_err() || is_error {
                return;
            }
        }
    });

    let mut bulk = Bulk { unsent, sent: VecDeque::new(), failed, tally: Tally::new(size) };
    let outcome = bulk.run(gateway, &stop).await.map_err(|error| bulk.give_up_sent(error));
    if size.is_none() {
        bulk.save_rest_of_pipe().await;
    }
    bulk.failed.sync();
    bulk.tally.finish(outcome)
}

impl Bulk {
    async fn run(&mut self, gateway: &Gateway, stop: &CancellationToken) -> Result<()> {
        let mut client = PublisherServiceClient::new(gateway.connect().await?.streaming());
        let (requests, outgoing) = mpsc::unbounded_channel();
        let mut responses =
            client.publish_stream(UnboundedReceiverStream::new(outgoing)).await?.into_inner();

        // Set once nothing more is to be sent.
        let mut end = None;
        loop {
            while let Some(batch) = self.sent.pop_front_if(|batch| batch.awaited() == 0) {
                self.account_for(batch);
            }
            if let Some(end) = end.take_if(|_| self.sent.is_empty()) {
                return end;
            }
            tokio::select! {
                biased;
                response = responses.message(), if !self.sent.is_empty() => {
                    self.apply(response?.unwrap_or_default().results)?;
                }
                () = stop.cancelled(), if end.is_none() => {
                    let last = self.last_line_sent();
                    let cause = format!("stopped; nothing after line {last} was sent");
                    end = Some(Err(Exit::Interrupted.because(cause)));
                }
                batch = self.unsent.recv(), if end.is_none() && self.sent.len() < WINDOW => {
                    match batch {
                        Some(Ok(batch)) => self.send(batch, &requests)?,
                        Some(Err(error)) => end = Some(Err(error)),
                        None => end = Some(Ok(())),
                    }
                }
            }
        }
    }

    fn send(
        &mut self,
        batch: Batch<pb::PublishRequest>,
        outgoing: &mpsc::UnboundedSender<pb::PublishStreamRequest>,
    ) -> Result<()> {
        if let Some(Err(error)) = &batch.lines[0].outcome
            && batch.is_document
        {
            self.save(&batch);
            return Err(error.clone());
        }
        let mut requests = Vec::with_capacity(batch.lines.len());
        let lines = batch.lines.into_iter().map(|Line { number, bytes, outcome }| {
            let outcome = outcome.map(|parsed| parsed.map(|request| requests.push(request)));
            Line { number, bytes, outcome }
        });
        let (lines, bytes_read) = (lines.collect(), batch.bytes_read);
        self.sent.push_back(Batch { lines, is_document: false, bytes_read });
        if !requests.is_empty() {
            // If the stream has broken, the next response says why.
            let _ = outgoing.send(pb::PublishStreamRequest { requests });
        }
        Ok(())
    }

    fn apply(&mut self, results: Vec<pb::PublishResult>) -> Result<()> {
        let Some(mut batch) = self.sent.pop_front_if(|batch| batch.awaited() == results.len())
        else {
            return Err(Exit::OutcomeUnknown.because("the gateway did not answer for every line"));
        };
        let awaited = batch.lines.iter_mut().filter(|line| line.is_ok());
        for (line, result) in awaited.zip(results) {
            line.outcome = Some(match result.result {
                Some(publish_result::Result::Published(_)) => Ok(()),
                Some(publish_result::Result::Failure(failure)) => Err(failure.into()),
                None => Err(Exit::OutcomeUnknown.because("the gateway gave no result")),
            });
        }
        self.account_for(batch);
        Ok(())
    }

    fn account_for(&mut self, batch: Batch<()>) {
        for line in batch.lines {
            if !line.is_ok() {
                self.failed.write(&line.bytes);
            }
            line.outcome.into_iter().for_each(|outcome| self.tally.count(line.number, outcome));
        }
        self.tally.show_progress(batch.bytes_read);
    }

    fn last_line_sent(&self) -> u64 {
        let last = self.sent.back().and_then(|batch| batch.lines.last());
        last.map_or(self.tally.last_line, |line| line.number)
    }

    /// Saves the lines that have no result, and says where to take the input up again.
    fn give_up_sent(&mut self, cause: Error) -> Error {
        if self.sent.is_empty() {
            return cause;
        }
        let (first, last) = (self.tally.last_line + 1, self.last_line_sent());
        std::mem::take(&mut self.sent).iter().for_each(|batch| self.save(batch));
        Exit::OutcomeUnknown.because(format!(
            "{cause}\nlines {first} to {last} may or may not be published; no later line was sent"
        ))
    }

    /// Whoever wrote to the pipe may have acknowledged those lines already.
    async fn save_rest_of_pipe(&mut self) {
        while let Ok(Some(Ok(batch))) = timeout(PIPE_SILENCE, self.unsent.recv()).await {
            self.save(&batch);
        }
    }

    fn save<T>(&mut self, batch: &Batch<T>) {
        batch.lines.iter().for_each(|line| self.failed.write(&line.bytes));
    }
}

impl Line<()> {
    fn is_ok(&self) -> bool {
        matches!(self.outcome, Some(Ok(())))
    }
}

impl Batch<()> {
    fn awaited(&self) -> usize {
        self.lines.iter().filter(|line| line.is_ok()).count()
    }
}
