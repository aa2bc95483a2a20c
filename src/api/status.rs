//! A failure as a gRPC status.

use http::{Method, Request, Response, StatusCode, header::CONTENT_TYPE};
use tonic::{Status, body::Body, metadata::MetadataValue};
use tonic_types::{ErrorDetails, StatusExt};

use crate::model::{Failure, reason_name};

pub(super) const REASON_TRAILER: &str = "rabbitgate-reason";
/// The message goes out twice, once percent-encoded, and clients allow trailers only 8 KiB.
const MESSAGE_BYTES: usize = 1500;

impl From<Failure> for Status {
    fn from(mut failure: Failure) -> Self {
        while failure.message.len() > MESSAGE_BYTES {
            failure.message.pop();
        }
        let reason = reason_name(failure.reason);
        let details = ErrorDetails::with_error_info(reason, "rabbitgate", []);
        let mut status =
            Status::with_error_details(failure.reason.code(), failure.message, details);
        status.metadata_mut().insert(REASON_TRAILER, MetadataValue::from_static(reason));
        status
    }
}

/// gRPC answers these with an HTTP error, so that a plain client does not take them for a success.
pub(super) fn refusal_of_other_protocols<B>(request: &Request<B>) -> Option<Response<Body>> {
    let content_type = request.headers().get(CONTENT_TYPE).and_then(|value| value.to_str().ok());
    let media_type =
        content_type.and_then(|value| value.split(';').next()).unwrap_or_default().trim();
    let status = if request.method() != Method::POST {
        StatusCode::METHOD_NOT_ALLOWED
    } else if !["application/grpc", "application/grpc+proto"]
        .iter()
        .any(|known| known.eq_ignore_ascii_case(media_type))
    {
        StatusCode::UNSUPPORTED_MEDIA_TYPE
    } else {
        return None;
    };
    let mut response =
        Response::new(Body::new("this is a gRPC API: POST application/grpc\n".to_owned()));
    *response.status_mut() = status;
    Some(response)
}
