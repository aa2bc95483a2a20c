//! Protobuf on the wire, with a reason for what cannot be decoded.

use std::marker::PhantomData;

use bytes::Buf;
use prost::{Message, Name};
use tonic::{
    Status,
    codec::{self, BufferSettings, DecodeBuf},
};
use tonic_prost::ProstEncoder;

use super::entries;
use crate::model::Failure;

/// Most calls are small, and each gets buffers of its own.
const FIRST_BUFFER: usize = 2048;
const FLUSH_BYTES: usize = 32 << 10;

pub struct Codec<Sent, Received>(PhantomData<(Sent, Received)>);

impl<Sent, Received> Default for Codec<Sent, Received> {
    fn default() -> Self {
        Self(PhantomData)
    }
}

impl<Sent: Message + 'static, Received: Name + Default + 'static> codec::Codec
    for Codec<Sent, Received>
{
    type Encode = Sent;
    type Decode = Received;
    type Encoder = ProstEncoder<Sent>;
    type Decoder = Self;

    fn encoder(&mut self) -> Self::Encoder {
        ProstEncoder::new(BufferSettings::new(FIRST_BUFFER, FLUSH_BYTES))
    }

    fn decoder(&mut self) -> Self {
        Self::default()
    }
}

impl<Sent, Received: Name + Default> codec::Decoder for Codec<Sent, Received> {
    type Item = Received;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<Received>, Status> {
        // As `Bytes`, from which a body is sliced and not copied.
        let bytes = buffer.copy_to_bytes(buffer.remaining());
        entries::check::<Received>(&bytes)?;
        let malformed = |error| {
            Failure::invalid(format!(
                "the message is not valid protobuf, or nests too deep: {error}"
            ))
            .into()
        };
        Received::decode(bytes).map(Some).map_err(malformed)
    }

    fn buffer_settings(&self) -> BufferSettings {
        BufferSettings::new(FIRST_BUFFER, FLUSH_BYTES)
    }
}
