//! A TCP proxy that adds latency. Unlike the proxy of the integration tests, it does not limit throughput.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

const ADDED_ROUND_TRIP_TIME: Duration = Duration::from_millis(20);

struct Chunk {
    due_at: Instant,
    bytes: Vec<u8>,
}

/// Starts a proxy to `target_port` on loopback, and returns its port. It runs until the process exits.
pub fn start_delay_proxy(target_port: u16) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let Ok(server) = TcpStream::connect(("127.0.0.1", target_port)) else { continue };
            spawn_forwarder(client.try_clone().unwrap(), server.try_clone().unwrap());
            spawn_forwarder(server, client);
        }
    });
    port
}

fn spawn_forwarder(mut input: TcpStream, mut output: TcpStream) {
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || {
        let mut buffer = vec![0; 1 << 18];
        while let Ok(length @ 1..) = input.read(&mut buffer) {
            let chunk = Chunk { due_at: Instant::now() + ADDED_ROUND_TRIP_TIME / 2, bytes: buffer[..length].to_vec() };
            if sender.send(chunk).is_err() {
                break;
            }
        }
    });
    thread::spawn(move || {
        output.set_nodelay(true)?;
        for chunk in receiver {
            thread::sleep(chunk.due_at.saturating_duration_since(Instant::now()));
            output.write_all(&chunk.bytes)?;
        }
        output.shutdown(Shutdown::Write)
    });
}
