//! Publish, PublishBatch and PublishStream.

mod content;
mod input;
mod verdicts;
