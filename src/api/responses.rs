//! Writes a call's responses. Each has a buffer of its own, which counts against its identity's budget
//! until the socket has taken it.

use std::{convert::Infallible, future::ready};

use bytes::{BufMut, Bytes};
use futures_util::{Stream, StreamExt, stream};
use http::{HeaderMap, HeaderValue, Response, header::CONTENT_TYPE};
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::Frame;
use prost::Message;
use tonic::{Status, body::Body};

use crate::{
    model::{Failure, Result},
    quota::{Budget, Permit},
};

const PREFIX_BYTES: usize = 5;
/// Responses that are ready together go in one frame. Some clients limit unread small frames.
const RESPONSES_PER_FRAME: usize = 64;

struct Counted {
    bytes: Vec<u8>,
    _memory: Permit,
}

impl AsRef<[u8]> for Counted {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

fn encode(messages: &[impl Message], budget: &Budget) -> Bytes {
    let lengths: Vec<_> = messages.iter().map(Message::encoded_len).collect();
    let mut bytes = Vec::with_capacity(lengths.iter().map(|length| PREFIX_BYTES + length).sum());
    for (message, length) in messages.iter().zip(lengths) {
        bytes.put_u8(0);
        bytes.put_u32(length as u32);
        message.encode_raw(&mut bytes);
    }
    Bytes::from_owner(Counted { _memory: budget.force(bytes.len()), bytes })
}

fn trailers(failure: Option<Failure>) -> HeaderMap {
    let mut trailers = HeaderMap::new();
    if let Err(unwritable) =
        failure.map_or_else(|| Status::ok(""), Status::from).add_header(&mut trailers)
    {
        let _ = unwritable.add_header(&mut trailers);
    }
    trailers
}

fn grpc(body: Body) -> Response<Body> {
    let mut response = Response::new(body);
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
    response
}

pub fn one(message: impl Message, budget: &Budget) -> Response<Body> {
    let body = Full::new(encode(&[message], budget)).with_trailers(ready(Some(Ok(trailers(None)))));
    grpc(Body::new(body))
}

/// The first failure ends the call.
pub fn many<M: Message + 'static>(
    messages: impl Stream<Item = Result<M>> + Send + 'static,
    budget: Budget,
) -> Response<Body> {
    let chunks = messages.ready_chunks(RESPONSES_PER_FRAME).boxed();
    let frames = stream::unfold(Some((chunks, budget)), |state| async move {
        let (mut chunks, budget) = state?;
        let Some(chunk) = chunks.next().await else {
            return Some((vec![Frame::trailers(trailers(None))], None));
        };
        let mut failure = None;
        let messages: Vec<_> = chunk
            .into_iter()
            .map_while(|item| item.map_err(|end| failure = Some(end)).ok())
            .collect();
        let mut frames =
            Vec::from_iter((!messages.is_empty()).then(|| Frame::data(encode(&messages, &budget))));
        let goes_on = failure.is_none();
        frames.extend(failure.map(|failure| Frame::trailers(trailers(Some(failure)))));
        Some((frames, goes_on.then_some((chunks, budget))))
    });
    grpc(Body::new(StreamBody::new(frames.flat_map(stream::iter).map(Ok::<_, Infallible>))))
}
