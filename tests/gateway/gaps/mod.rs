//! Sources that could go quiet or skip messages: each goes on, or says what happened.

mod cluster;
mod exchanges;
mod pull;
mod streams;
mod tokens;

use rabbitgate::pb::{stream_offset::Position, *};

use crate::support::*;

fn from_log(position: Position) -> ConsumeRequest {
    let offset = Some(StreamOffset { position: Some(position) });
    from_queue_with("log", ConsumeOptions { offset, ..Default::default() })
}

fn named(position: StreamPosition) -> Position {
    Position::Named(position.into())
}
