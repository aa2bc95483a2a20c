//! The byte stream under lapin: TCP or TLS, with every frame made safe for lapin to parse.

use std::{
    io::{self, IoSlice, Read, Write},
    net::SocketAddr,
    os::fd::{AsFd, AsRawFd},
    pin::Pin,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
    task::{Context, Poll, ready},
    time::{Duration, Instant},
};

use async_rs::{Runtime, Tokio, traits::Reactor, util::RuntimeParts};
use futures_util::Stream;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::{InboundGate, frames::FrameReader, version::BrokerVersion};

pub trait Socket: AsyncRead + AsyncWrite + Send + Unpin {}

impl<S: AsyncRead + AsyncWrite + Send + Unpin> Socket for S {}

pub struct Transport {
    socket: Box<dyn Socket>,
    frames: FrameReader,
    gate: Arc<InboundGate>,
    /// Set at every read, for the watchdog to clear.
    heard: Arc<AtomicBool>,
    /// Set at the first frame.
    pub version: Arc<OnceLock<Option<BrokerVersion>>>,
    /// lapin drops its stream however the connection ends, which makes this the surest signal.
    _closed: DropGuard,
}

impl Transport {
    pub fn new(
        socket: Box<dyn Socket>,
        gate: Arc<InboundGate>,
        heard: Arc<AtomicBool>,
        closed: CancellationToken,
    ) -> Self {
        let frames = FrameReader::reporting_to(gate.clone());
        Self { socket, frames, gate, heard, version: Arc::default(), _closed: closed.drop_guard() }
    }
}

impl futures_io::AsyncRead for Transport {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        out: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        let Self { socket, frames, gate, heard, version, .. } = self.get_mut();
        let read = ready!(frames.read(out, |space| {
            ready!(gate.poll_open(cx));
            let mut space = ReadBuf::new(space);
            ready!(Pin::new(&mut *socket).poll_read(cx, &mut space))?;
            heard.store(true, Ordering::Relaxed);
            Poll::Ready(Ok(space.filled().len()))
        }))?;
        version.get_or_init(|| BrokerVersion::from_greeting(&out[..read]));
        Poll::Ready(Ok(read))
    }
}

impl futures_io::AsyncWrite for Transport {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write(cx, data)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        data: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write_vectored(cx, data)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(cx)
    }

    fn poll_close(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}

/// Tokio, except that its streams are ours: lapin takes the stream's type from its reactor.
#[derive(Debug, Clone)]
pub struct TransportReactor(Tokio);

pub fn runtime() -> Runtime<RuntimeParts<Tokio, TransportReactor>> {
    Runtime::new(RuntimeParts::new(Tokio::current(), TransportReactor(Tokio::current())))
}

impl Reactor for TransportReactor {
    type TcpStream = Transport;
    type Sleep = <Tokio as Reactor>::Sleep;

    fn register<H: Read + Write + AsFd + AsRawFd + Send + 'static>(
        &self,
        socket: H,
    ) -> io::Result<impl futures_io::AsyncRead + futures_io::AsyncWrite + Send + Unpin + 'static>
    {
        self.0.register(socket)
    }

    fn sleep(&self, duration: Duration) -> Self::Sleep {
        self.0.sleep(duration)
    }

    fn interval(&self, period: Duration) -> impl Stream<Item = Instant> + Send + 'static {
        self.0.interval(period)
    }

    fn tcp_connect_addr(
        &self,
        _: SocketAddr,
    ) -> impl Future<Output = io::Result<Transport>> + Send + 'static {
        std::future::ready(Err(io::Error::other("the gateway dials its own connections")))
    }
}
