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

/// The contract's descriptors, for reflection.
pub const DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("contract");
