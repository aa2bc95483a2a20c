//! The generated code: the public contract, and the gateway's own formats in [`internal`].

#[allow(clippy::large_enum_variant)]
mod generated {
    pub mod v1 {
        tonic::include_proto!("rabbitgate.v1");
    }

    pub mod internal {
        tonic::include_proto!("rabbitgate.internal");
    }
}

pub mod health {
    tonic::include_proto!("grpc.health.v1");
}

pub use generated::{internal, v1::*};

impl Reason {
    /// The status code that the contract gives each reason.
    pub fn code(self) -> tonic::Code {
        use Reason::*;
        use tonic::Code;
        match self {
            InvalidRequest | TooLarge | Undecodable => Code::InvalidArgument,
            AccessDenied => Code::PermissionDenied,
            NotFound => Code::NotFound,
            Conflict | Unroutable | StaleAck | Unsupported => Code::FailedPrecondition,
            Rejected | LimitReached => Code::ResourceExhausted,
            BrokerUnavailable | BrokerBlocked | WrongReplica | ShuttingDown => Code::Unavailable,
            OutcomeUnknown | Unspecified => Code::Unknown,
            ConsumerCancelled | PartialFailure => Code::Aborted,
            NoReply => Code::DeadlineExceeded,
        }
    }
}

/// The contract's descriptors, for reflection.
pub const DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("contract");
