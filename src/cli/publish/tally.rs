//! The progress bar and the summary of a bulk publish.

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};

use crate::cli::{
    error::{Exit, Result},
    terminal,
};

pub struct Tally {
    /// Draws only if standard error is a terminal.
    bar: ProgressBar,
    published: u64,
    failed: u64,
    pub last_line: u64,
    /// The exit status that the failures call for if no line succeeds.
    failure: Option<Exit>,
}

impl Tally {
    pub fn new(size: Option<u64>) -> Self {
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

    pub fn count(&mut self, number: u64, outcome: Result<()>) {
        self.last_line = number;
        let Err(error) = outcome else {
            self.published += 1;
            return;
        };
        self.failed += 1;
        // Any other status would promise that nothing was sent.
        if self.failure.is_none() || error.exit == Exit::OutcomeUnknown {
            self.failure = Some(error.exit);
        }
        self.bar.suspend(|| terminal::warn(format!("line {number}: {error}")));
    }

    pub fn show_progress(&self, bytes_read: u64) {
        self.bar.set_message(self.summary());
        self.bar.set_position(bytes_read);
    }

    fn summary(&self) -> String {
        format!("{} published, {} failed", self.published, self.failed)
    }

    pub fn finish(self, outcome: Result<()>) -> Result<()> {
        self.bar.finish_and_clear();
        let printed = terminal::say(self.summary());
        outcome?;
        let Some(failure) = self.failure else { return printed };
        let exit = if self.published == 0 { failure } else { Exit::Incomplete };
        let (failed, all) = (self.failed, self.failed + self.published);
        Err(exit.because(format!("{failed} of {all} lines failed")))
    }
}
