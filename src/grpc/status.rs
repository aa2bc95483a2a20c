//! A failure as a gRPC status.

use tonic::{Status, metadata::MetadataValue};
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
        let mut status = Status::with_error_details(failure.code(), failure.message, details);
        status.metadata_mut().insert(REASON_TRAILER, MetadataValue::from_static(reason));
        status
    }
}
