//! Ports that stay reserved for one test, even while its server is down.

use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::ops::Range;

/// These ports and their cluster bus ports are below the kernel's ephemeral port range.
const PORT_RANGE: Range<u16> = 10_000..20_000;
const CLUSTER_BUS_OFFSET: u16 = 10_000;

pub struct ReservedPort {
    pub number: u16,
    /// The UDP port with the same number serves as a lock between processes. It is released when its process exits.
    _lock: UdpSocket,
}

impl ReservedPort {
    pub fn reserve() -> Self {
        let is_free = |number| TcpListener::bind((Ipv4Addr::LOCALHOST, number)).is_ok();
        loop {
            let number = fastrand::u16(PORT_RANGE);
            if let Ok(lock) = UdpSocket::bind((Ipv4Addr::LOCALHOST, number))
                && is_free(number)
                && is_free(number + CLUSTER_BUS_OFFSET)
            {
                return Self { number, _lock: lock };
            }
        }
    }

    pub fn get_cluster_bus_port(&self) -> u16 {
        self.number + CLUSTER_BUS_OFFSET
    }

    pub fn get_address(&self) -> String {
        format!("127.0.0.1:{}", self.number)
    }
}
