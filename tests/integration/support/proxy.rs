//! A TCP proxy that injects network faults.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use super::{KafkaClient, ReservedPort, wait_until_ok};

pub struct Proxy(Arc<SharedProxy>);

/// The part of the proxy that its threads share.
struct SharedProxy {
    routes: Vec<Route>,
    protocol: Protocol,
    state: Mutex<ProxyState>,
    mode_changed: Condvar,
}

struct Route {
    listen_port: ReservedPort,
    target_port: u16,
}

#[derive(Clone, Copy, PartialEq)]
enum Protocol {
    /// Bytes are forwarded as they arrive.
    Raw,
    /// Complete frames are forwarded, and broker ports in replies are rewritten.
    Kafka,
}

#[derive(Default)]
struct ProxyState {
    mode: Mode,
    reply_delay: Duration,
    /// Selects the next request whose reply is dropped.
    drop_reply_filter: Option<fn(&[u8]) -> bool>,
    dropped_reply_count: usize,
    /// It replaces the target port of every route.
    redirect_port: Option<u16>,
    connections: Vec<Weak<Connection>>,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Mode {
    #[default]
    Forwarding,
    Paused,
    Rejecting,
    Stopped,
}

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    Request,
    Reply,
}

struct Connection {
    client: TcpStream,
    server: TcpStream,
    is_blackholed: AtomicBool,
    drops_next_reply: AtomicBool,
}

impl Connection {
    fn close(&self) {
        let _ = self.client.shutdown(Shutdown::Both);
        let _ = self.server.shutdown(Shutdown::Both);
    }
}

impl Proxy {
    pub fn for_port(target_port: u16) -> Self {
        Self::start(vec![target_port], Protocol::Raw)
    }

    /// Starts a proxy for all brokers. It replaces their ports in replies, so that clients cannot bypass it.
    pub fn for_kafka(kafka: &KafkaClient) -> Self {
        let parse_port = |address: &str| address.rsplit_once(':').unwrap().1.parse().unwrap();
        Self::start(kafka.bootstrap_servers.split(',').map(parse_port).collect(), Protocol::Kafka)
    }

    fn start(target_ports: Vec<u16>, protocol: Protocol) -> Self {
        let create_route = |target_port| Route { listen_port: ReservedPort::reserve(), target_port };
        let routes = target_ports.into_iter().map(create_route).collect();
        let shared = Arc::new(SharedProxy { routes, protocol, state: Mutex::default(), mode_changed: Condvar::new() });
        for route in &shared.routes {
            let listener = wait_until_ok("the proxy to listen", || TcpListener::bind(route.listen_port.get_address()));
            let shared = shared.clone();
            let target_port = route.target_port;
            thread::spawn(move || shared.accept_connections(&listener, target_port));
        }
        Self(shared)
    }

    pub fn get_port(&self) -> u16 {
        self.0.routes[0].listen_port.number
    }

    /// Returns the addresses of the proxy in the format of `bootstrap.servers`.
    pub fn get_addresses(&self) -> String {
        self.0.routes.iter().map(|route| route.listen_port.get_address()).collect::<Vec<_>>().join(",")
    }

    fn get_connections(&self) -> Vec<Arc<Connection>> {
        self.0.state.lock().connections.iter().filter_map(Weak::upgrade).collect()
    }

    fn set_mode(&self, mode: Mode) {
        self.0.state.lock().mode = mode;
        self.0.mode_changed.notify_all();
    }

    /// Closes the open connections. New connections are still accepted.
    pub fn close_connections(&self) {
        for connection in self.get_connections() {
            connection.close();
        }
    }

    /// Discards all further traffic of the open connections without closing them, as a firewall does after it has
    /// dropped their state.
    pub fn blackhole_connections(&self) {
        for connection in self.get_connections() {
            connection.is_blackholed.store(true, Ordering::SeqCst);
        }
    }

    /// Blocks all traffic until [`Self::resume_traffic`] is called.
    pub fn pause_traffic(&self) {
        self.set_mode(Mode::Paused);
    }

    /// Closes the open connections, and every new one until [`Self::resume_traffic`] is called.
    pub fn reject_connections(&self) {
        self.set_mode(Mode::Rejecting);
        self.close_connections();
    }

    pub fn resume_traffic(&self) {
        self.set_mode(Mode::Forwarding);
    }

    /// Closes the open connections, and forwards new ones to `port`, or with `None` to the original target.
    pub fn redirect_connections(&self, port: Option<u16>) {
        self.0.state.lock().redirect_port = port;
        self.close_connections();
    }

    pub fn delay_replies(&self, delay: Duration) {
        self.0.state.lock().reply_delay = delay;
    }

    /// Forwards the next request that satisfies `request_filter`, but closes its connection instead of forwarding
    /// the reply.
    pub fn drop_reply_to(&self, request_filter: fn(&[u8]) -> bool) {
        self.0.state.lock().drop_reply_filter = Some(request_filter);
    }

    /// Drops the reply to the next `EndTxn` request: the broker commits, but the client gets no confirmation.
    pub fn drop_commit_reply(&self) {
        const END_TXN_API_KEY: [u8; 2] = 26_i16.to_be_bytes();
        self.drop_reply_to(|frame| frame[4..6] == END_TXN_API_KEY);
    }

    pub fn get_dropped_reply_count(&self) -> usize {
        self.0.state.lock().dropped_reply_count
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.set_mode(Mode::Stopped);
        self.close_connections();
        for route in &self.0.routes {
            // This connection unblocks the thread that waits in `accept`.
            let _ = TcpStream::connect(route.listen_port.get_address());
        }
    }
}

impl SharedProxy {
    fn accept_connections(self: Arc<Self>, listener: &TcpListener, target_port: u16) {
        for client in listener.incoming().flatten() {
            let mut state = self.state.lock();
            match state.mode {
                Mode::Stopped => return,
                Mode::Rejecting => continue,
                Mode::Forwarding | Mode::Paused => {}
            }
            let target_port = state.redirect_port.unwrap_or(target_port);
            let Ok(server) = TcpStream::connect((Ipv4Addr::LOCALHOST, target_port)) else { continue };
            let connection =
                Arc::new(Connection { client, server, is_blackholed: false.into(), drops_next_reply: false.into() });
            state.connections.retain(|connection| connection.strong_count() > 0);
            state.connections.push(Arc::downgrade(&connection));
            for direction in [Direction::Request, Direction::Reply] {
                let shared = self.clone();
                let connection = connection.clone();
                thread::spawn(move || {
                    let _ = shared.forward_messages(&connection, direction);
                    // The client of a blackholed connection must not notice that the server has closed it.
                    if direction == Direction::Request || !connection.is_blackholed.load(Ordering::SeqCst) {
                        connection.close();
                    }
                });
            }
        }
    }

    /// Forwards one direction of `connection` until an I/O error occurs or a reply is dropped.
    fn forward_messages(&self, connection: &Connection, direction: Direction) -> io::Result<()> {
        let (input, mut output) = match direction {
            Direction::Request => (&connection.client, &connection.server),
            Direction::Reply => (&connection.server, &connection.client),
        };
        output.set_nodelay(true)?;
        loop {
            let mut message = match self.protocol {
                Protocol::Raw => read_chunk(input)?,
                Protocol::Kafka => read_kafka_frame(input)?,
            };
            let mut state = self.state.lock();
            self.mode_changed.wait_while(&mut state, |state| state.mode == Mode::Paused);
            if connection.is_blackholed.load(Ordering::SeqCst) {
                continue;
            }
            match direction {
                Direction::Request => {
                    if state.drop_reply_filter.take_if(|request_filter| request_filter(&message)).is_some() {
                        connection.drops_next_reply.store(true, Ordering::SeqCst);
                    }
                    drop(state);
                }
                Direction::Reply => {
                    if connection.drops_next_reply.load(Ordering::SeqCst) {
                        state.dropped_reply_count += 1;
                        return Ok(());
                    }
                    let reply_delay = state.reply_delay;
                    drop(state);
                    thread::sleep(reply_delay);
                    if self.protocol == Protocol::Kafka {
                        self.rewrite_broker_ports(&mut message);
                    }
                }
            }
            output.write_all(&message)?;
        }
    }

    /// Replaces each broker port in `reply` with the proxy's port. In the Kafka protocol, the port of a broker always
    /// follows its host as a 4-byte integer.
    fn rewrite_broker_ports(&self, reply: &mut [u8]) {
        const HOST: &[u8] = b"127.0.0.1";
        let port_offsets: Vec<_> = memchr::memmem::find_iter(reply, HOST).map(|offset| offset + HOST.len()).collect();
        for offset in port_offsets {
            if let Some(port) = reply.get_mut(offset..offset + 4)
                && let Some(route) = self.routes.iter().find(|route| *port == encode_port(route.target_port))
            {
                port.copy_from_slice(&encode_port(route.listen_port.number));
            }
        }
    }
}

fn encode_port(port: u16) -> [u8; 4] {
    u32::from(port).to_be_bytes()
}

fn read_chunk(mut input: &TcpStream) -> io::Result<Vec<u8>> {
    let mut buffer = [0; 16 * 1024];
    match input.read(&mut buffer)? {
        0 => Err(io::ErrorKind::UnexpectedEof.into()),
        length => Ok(buffer[..length].to_vec()),
    }
}

/// Reads one Kafka request or reply, including its length prefix.
fn read_kafka_frame(mut input: &TcpStream) -> io::Result<Vec<u8>> {
    let mut length_prefix = [0; 4];
    input.read_exact(&mut length_prefix)?;
    let mut frame = vec![0; 4 + u32::from_be_bytes(length_prefix) as usize];
    frame[..4].copy_from_slice(&length_prefix);
    input.read_exact(&mut frame[4..])?;
    Ok(frame)
}
