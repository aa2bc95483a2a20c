//! Just enough AMQP 0-9-1 to publish what lapin refuses to encode.

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::support::{PATIENCE, Vhost, within};

/// A class and a method within it.
type Method = [u16; 2];

const CONNECTION_START: Method = [10, 10];
const CONNECTION_START_OK: Method = [10, 11];
const CONNECTION_TUNE: Method = [10, 30];
const CONNECTION_TUNE_OK: Method = [10, 31];
const CONNECTION_OPEN: Method = [10, 40];
const CONNECTION_OPEN_OK: Method = [10, 41];
const CHANNEL_OPEN: Method = [20, 10];
const CHANNEL_OPEN_OK: Method = [20, 11];
const BASIC_PUBLISH: Method = [60, 40];
const BASIC_ACK: Method = [60, 80];
const CONFIRM_SELECT: Method = [85, 10];
const CONFIRM_SELECT_OK: Method = [85, 11];

const METHOD_FRAME: u8 = 1;
const HEADER_FRAME: u8 = 2;
const BODY_FRAME: u8 = 3;
const FRAME_END: u8 = 0xce;
const FRAME_MAX: u32 = 131_072;
const CHANNEL: u16 = 1;

/// The one property that a message has.
pub enum Property<'a> {
    CorrelationId(&'a [u8]),
    /// The value is as on the wire, type letter first.
    Header {
        name: &'a [u8],
        value: &'a [u8],
    },
}

pub struct RawPublisher(TcpStream);

impl RawPublisher {
    pub async fn connect(vhost: &Vhost) -> Self {
        let mut amqp = Self(TcpStream::connect(("127.0.0.1", vhost.rabbit.port)).await.unwrap());
        amqp.0.write_all(b"AMQP\x00\x00\x09\x01").await.unwrap();
        amqp.receive(CONNECTION_START).await;
        let login = [long(b""), short(b"PLAIN"), long(b"\0guest\0guest"), short(b"en_US")];
        amqp.send(0, CONNECTION_START_OK, &login.concat()).await;
        amqp.receive(CONNECTION_TUNE).await;
        let tuning = [&CHANNEL.to_be_bytes()[..], &FRAME_MAX.to_be_bytes()[..], &[0, 0][..]];
        amqp.send(0, CONNECTION_TUNE_OK, &tuning.concat()).await;
        amqp.send(0, CONNECTION_OPEN, &[short(vhost.name.as_bytes()), vec![0, 0]].concat()).await;
        amqp.receive(CONNECTION_OPEN_OK).await;
        amqp.send(CHANNEL, CHANNEL_OPEN, &[0]).await;
        amqp.receive(CHANNEL_OPEN_OK).await;
        amqp.send(CHANNEL, CONFIRM_SELECT, &[0]).await;
        amqp.receive(CONFIRM_SELECT_OK).await;
        amqp
    }

    /// Publishes a short body, and waits for the confirm.
    pub async fn publish(
        &mut self,
        exchange: &str,
        key: &[u8],
        property: Property<'_>,
        body: &str,
    ) {
        let route = [vec![0, 0], short(exchange.as_bytes()), short(key), vec![0]];
        self.send(CHANNEL, BASIC_PUBLISH, &route.concat()).await;

        let (flag, encoded): (u16, _) = match property {
            Property::CorrelationId(id) => (0x0400, short(id)),
            Property::Header { name, value } => (0x2000, table(name, value)),
        };
        let mut header = [BASIC_PUBLISH[0], 0].map(u16::to_be_bytes).concat();
        header.extend((body.len() as u64).to_be_bytes());
        header.extend(flag.to_be_bytes());
        header.extend(encoded);
        self.frame(HEADER_FRAME, CHANNEL, &header).await;
        self.frame(BODY_FRAME, CHANNEL, body.as_bytes()).await;
        self.receive(BASIC_ACK).await;
    }

    async fn send(&mut self, channel: u16, method: Method, arguments: &[u8]) {
        let payload = [method.map(u16::to_be_bytes).concat(), arguments.to_vec()].concat();
        self.frame(METHOD_FRAME, channel, &payload).await;
    }

    async fn frame(&mut self, kind: u8, channel: u16, payload: &[u8]) {
        let frame = [vec![kind], channel.to_be_bytes().to_vec(), long(payload), vec![FRAME_END]];
        self.0.write_all(&frame.concat()).await.unwrap();
    }

    async fn receive(&mut self, method: Method) {
        let mut kind_and_channel = [0; 3];
        within(PATIENCE, "a frame", self.0.read_exact(&mut kind_and_channel)).await.unwrap();
        let mut rest = vec![0; self.0.read_u32().await.unwrap() as usize + 1];
        self.0.read_exact(&mut rest).await.unwrap();
        let expected = method.map(u16::to_be_bytes).concat();
        assert!(rest.starts_with(&expected), "expected {method:?}, got {}", rest.escape_ascii());
    }
}

/// A header value: a table in a table, and so on.
pub fn nested_tables(depth: usize) -> Vec<u8> {
    (0..depth).fold(b"V".to_vec(), |inner, _| [b"F".to_vec(), table(b"inner", &inner)].concat())
}

fn table(name: &[u8], value: &[u8]) -> Vec<u8> {
    long(&[short(name), value.to_vec()].concat())
}

fn short(text: &[u8]) -> Vec<u8> {
    [&[text.len() as u8][..], text].concat()
}

fn long(text: &[u8]) -> Vec<u8> {
    [&(text.len() as u32).to_be_bytes()[..], text].concat()
}
