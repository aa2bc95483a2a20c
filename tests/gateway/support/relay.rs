//! A TCP relay on loopback that fails on demand.

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{
        TcpListener, TcpStream,
        tcp::{ReadHalf, WriteHalf},
    },
    sync::watch,
};
use tokio_util::task::AbortOnDropHandle;

#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    ToServer,
    ToClient,
    Both,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Flow {
    #[default]
    Pass,
    Stall,
    Discard,
}

#[derive(Default)]
struct State {
    to_server: Flow,
    to_client: Flow,
    refusing: bool,
    cuts: u64,
}

/// Each fault applies to open connections and later ones, until [`Relay::restore`].
pub struct Relay {
    pub port: u16,
    state: watch::Sender<State>,
    _listener: AbortOnDropHandle<()>,
}

impl Relay {
    pub async fn to(server_port: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let port = listener.local_addr().unwrap().port();
        let (state, watched) = watch::channel(State::default());
        let accepting = tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                let state = watched.borrow();
                if !state.refusing {
                    tokio::spawn(carry(client, server_port, watched.clone(), state.cuts));
                }
            }
        });
        Self { port, state, _listener: AbortOnDropHandle::new(accepting) }
    }

    /// Closes the open connections, and loses whatever was stalled. New ones are still taken.
    pub fn cut(&self) {
        self.state.send_modify(|state| state.cuts += 1);
    }

    /// An outage: closes the open connections, and every new one at once.
    pub fn refuse(&self) {
        self.state.send_modify(|state| state.refusing = true);
        self.cut();
    }

    /// Holds bytes back; they arrive after [`Relay::restore`].
    pub fn stall(&self, direction: Direction) {
        self.set(direction, Flow::Stall);
    }

    /// Loses bytes and closes nothing. A connection that lost some is of no more use.
    pub fn discard(&self, direction: Direction) {
        self.set(direction, Flow::Discard);
    }

    /// Takes connections and passes bytes again.
    pub fn restore(&self) {
        self.state.send_modify(|state| *state = State { cuts: state.cuts, ..State::default() });
    }

    fn set(&self, direction: Direction, flow: Flow) {
        self.state.send_modify(|state| {
            if direction != Direction::ToClient {
                state.to_server = flow;
            }
            if direction != Direction::ToServer {
                state.to_client = flow;
            }
        });
    }
}

/// Ends with the connection, at the next cut, or when the relay is dropped.
async fn carry(mut client: TcpStream, port: u16, mut state: watch::Receiver<State>, cuts: u64) {
    let Ok(mut server) = TcpStream::connect(("127.0.0.1", port)).await else { return };
    let _ = (client.set_nodelay(true), server.set_nodelay(true));
    let ((from_client, to_client), (from_server, to_server)) = (client.split(), server.split());
    let up = pump(from_client, to_server, state.clone(), |state| state.to_server);
    let down = pump(from_server, to_client, state.clone(), |state| state.to_client);
    let cut = async { state.wait_for(|state| state.cuts != cuts).await.is_ok() };
    tokio::select! {
        biased;
        _ = cut => {}
        _ = async { tokio::join!(up, down) } => {}
    }
}

async fn pump(
    mut from: ReadHalf<'_>,
    mut to: WriteHalf<'_>,
    mut state: watch::Receiver<State>,
    flow: fn(&State) -> Flow,
) -> Option<()> {
    let mut buffer = vec![0; 64 << 10];
    while let Ok(length @ 1..) = from.read(&mut buffer).await {
        let unstalled = state.wait_for(|state| flow(state) != Flow::Stall);
        let now = unstalled.await.map(|state| flow(&state)).ok()?;
        if now == Flow::Pass {
            to.write_all(&buffer[..length]).await.ok()?;
        }
    }
    // A link that passes nothing does not pass a close either.
    state.wait_for(|state| flow(state) == Flow::Pass).await.ok()?;
    to.shutdown().await.ok()
}
