//! Parses the reply of `CLUSTER NODES`: one node's view of the cluster. No I/O.

use std::net::IpAddr;

use super::resp::{Replies, Reply};
use crate::job::Address;
use crate::slots::SlotSet;

const FLAGS_FIELD_INDEX: usize = 2;
const FIRST_SLOT_FIELD_INDEX: usize = 8;

#[derive(Clone, Debug, PartialEq)]
pub struct ClusterView {
    /// The node that sent the reply.
    pub myself: ClusterNode,
    pub others: Vec<ClusterNode>,
}

/// A primary or a replica. The migration fields are filled only for [`ClusterView::myself`].
#[derive(Clone, Debug, Default, PartialEq, Hash)]
pub struct ClusterNode {
    pub id: String,
    /// Empty if the node does not know its own IP address.
    pub ip: String,
    pub hostname: Option<String>,
    pub port: u16,
    pub epoch: u64,
    pub slots: SlotSet,
    pub migrating_slots: SlotSet,
    pub importing_slots: SlotSet,
    migrations: Vec<SlotMigration>,
}

#[derive(Clone, Debug, PartialEq, Hash)]
struct SlotMigration {
    slot: u16,
    target_node_id: String,
}

/// How clients address the nodes: the server's `cluster-preferred-endpoint-type`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum EndpointType {
    Ip,
    Hostname,
    /// `unknown-endpoint`: every node is on the host that the client has connected to, such as a load balancer.
    Unknown,
}

impl EndpointType {
    /// Infers the type from the reply of `CLUSTER SLOTS`, which is `[[first_slot, last_slot, [host, port, …], …], …]`.
    pub fn infer(reply: &Replies) -> Self {
        const FIRST_NODE_INDEX: usize = 4;
        match (reply.get(FIRST_NODE_INDEX), reply.get(FIRST_NODE_INDEX + 1)) {
            (Reply::Array(_), Reply::Nil) => Self::Unknown,
            // The host is empty if the node does not know its IP address, and `?` if it lacks the preferred host name.
            (_, Reply::String(host)) if !host.is_empty() && !is_ip_address(host) => Self::Hostname,
            _ => Self::Ip,
        }
    }
}

fn is_ip_address(host: &[u8]) -> bool {
    str::from_utf8(host).is_ok_and(|host| host.parse::<IpAddr>().is_ok())
}

impl ClusterNode {
    /// Returns the addresses to try, in order. `seed_host` is the host that sent the view.
    pub(super) fn list_addresses(&self, endpoint_type: EndpointType, seed_host: &str) -> Vec<Address> {
        let ip = if self.ip.is_empty() { seed_host } else { &self.ip };
        let mut hosts = match (endpoint_type, &self.hostname) {
            (EndpointType::Hostname, Some(hostname)) => vec![hostname.as_str()],
            // The seed may be a node itself, whose host does not forward connections to the other nodes.
            (EndpointType::Unknown, _) => vec![seed_host, ip],
            (EndpointType::Ip | EndpointType::Hostname, _) => vec![ip],
        };
        hosts.dedup();
        hosts.into_iter().map(|host| Address { host: host.to_owned(), port: self.port }).collect()
    }

    /// Parses `id ip:port@bus-port[,hostname] flags primary-id ping-sent pong-received epoch link-state slots…`.
    fn parse(line: &str) -> Option<Self> {
        let fields: Vec<_> = line.split_ascii_whitespace().collect();
        let [id, address, _, _, _, _, epoch, ..] = fields[..] else { return None };
        let mut address_parts = address.split(',');
        let (ip, port) = address_parts.next()?.split('@').next()?.rsplit_once(':')?;
        let mut node = Self {
            id: id.to_owned(),
            ip: ip.to_owned(),
            hostname: address_parts.next().filter(|hostname| !hostname.is_empty()).map(String::from),
            port: port.parse().ok()?,
            epoch: epoch.parse().ok()?,
            ..Self::default()
        };
        node.parse_slots(fields.get(FIRST_SLOT_FIELD_INDEX..).unwrap_or_default())?;
        Some(node)
    }

    /// Each field is a slot, a range `first-last`, or a marker `[slot->-target]` or `[slot-<-source]`.
    fn parse_slots(&mut self, fields: &[&str]) -> Option<()> {
        let mut owned_ranges = Vec::new();
        let mut importing_slots = Vec::new();
        for field in fields {
            let marker = field.trim_matches(['[', ']']);
            if let Some((slot, target)) = marker.split_once("->-") {
                self.migrations.push(SlotMigration { slot: slot.parse().ok()?, target_node_id: target.to_owned() });
            } else if let Some((slot, _)) = marker.split_once("-<-") {
                importing_slots.push(slot.parse().ok()?);
            } else {
                let (first, last) = field.split_once('-').unwrap_or((field, field));
                owned_ranges.push(first.parse().ok()?..=last.parse().ok()?);
            }
        }
        self.slots = owned_ranges.into_iter().collect();
        self.migrating_slots = self.migrations.iter().map(|migration| migration.slot..=migration.slot).collect();
        self.importing_slots = importing_slots.into_iter().map(|slot| slot..=slot).collect();
        Some(())
    }
}

impl ClusterView {
    /// Returns `None` if a line is malformed, or no line has the flag `myself`.
    pub fn parse(text: &str) -> Option<Self> {
        let mut myself = None;
        let mut others = Vec::new();
        for line in text.lines() {
            let node = ClusterNode::parse(line)?;
            let flags = line.split_ascii_whitespace().nth(FLAGS_FIELD_INDEX)?;
            if flags.split(',').any(|flag| flag == "myself") {
                myself = Some(node);
            } else {
                others.push(node);
            }
        }
        Some(Self { myself: myself?, others })
    }

    pub fn iter_nodes(&self) -> impl Iterator<Item = &ClusterNode> {
        std::iter::once(&self.myself).chain(&self.others)
    }

    /// Returns whether `later` has two of this view's nodes, or its only one. One of several is not enough, because a
    /// node keeps its ID when it is reset and joins another cluster.
    pub fn is_same_cluster(&self, later: &Self) -> bool {
        let shared_nodes = self.iter_nodes().filter(|node| later.iter_nodes().any(|other| other.id == node.id));
        shared_nodes.count() >= self.iter_nodes().count().min(2)
    }

    /// Returns the nodes that own one of `slots`, or to which this node is migrating one of them.
    pub fn find_nodes_for_slots<'a>(&'a self, slots: &'a SlotSet) -> impl Iterator<Item = &'a ClusterNode> {
        self.iter_nodes().filter(|node| node.slots.overlaps(slots) || self.is_migration_target(node, slots))
    }

    fn is_migration_target(&self, node: &ClusterNode, slots: &SlotSet) -> bool {
        self.myself
            .migrations
            .iter()
            .any(|migration| migration.target_node_id == node.id && slots.contains(migration.slot))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_view() -> ClusterView {
        ClusterView::parse(
            "aa :7000@17000 myself,master - 0 0 3 connected 0-99 200 [5->-cc] [300-<-bb]\n\
             bb ::1:7001@17001,b.example,tls-port=0 master - 0 1 2 connected 300-400\n\
             cc 127.0.0.1:7002@17002, master - 0 1 0 connected\n",
        )
        .unwrap()
    }

    #[test]
    fn the_epoch_slots_and_migration_markers_are_parsed() {
        let ClusterNode { epoch, slots, migrating_slots, importing_slots, .. } = parse_view().myself;
        assert_eq!(format!("{epoch} {slots} {migrating_slots} {importing_slots}"), "3 0-99,200 5 300");
    }

    #[test]
    fn an_address_has_the_preferred_endpoint_type_or_falls_back_to_the_seed_host() {
        let view = parse_view();
        let format_addresses = |endpoint_type| -> Vec<_> {
            let addresses = view.iter_nodes().flat_map(|node| node.list_addresses(endpoint_type, "seed"));
            addresses.map(|address| address.to_string()).collect()
        };
        assert_eq!(format_addresses(EndpointType::Ip), ["seed:7000", "[::1]:7001", "127.0.0.1:7002"]);
        assert_eq!(format_addresses(EndpointType::Hostname), ["seed:7000", "b.example:7001", "127.0.0.1:7002"]);
        assert_eq!(
            format_addresses(EndpointType::Unknown),
            ["seed:7000", "seed:7001", "[::1]:7001", "seed:7002", "127.0.0.1:7002"]
        );
    }

    #[test]
    fn the_endpoint_type_is_inferred_from_the_first_host_of_cluster_slots() {
        let infer_type = |wire: &str| EndpointType::infer(&Replies::parse(wire.as_bytes(), 1));
        for (host, expected) in [
            ("$8\r\n10.0.0.1", EndpointType::Ip),
            ("$0\r\n", EndpointType::Ip),
            ("$9\r\nb.example", EndpointType::Hostname),
            ("$1\r\n?", EndpointType::Hostname),
            ("$-1", EndpointType::Unknown),
        ] {
            assert_eq!(infer_type(&format!("*1\r\n*3\r\n:0\r\n:99\r\n*2\r\n{host}\r\n:7000\r\n")), expected, "{host}");
        }
        assert_eq!(infer_type("-NOPERM\r\n"), EndpointType::Ip);
        assert_eq!(infer_type("*0\r\n"), EndpointType::Ip);
    }

    #[test]
    fn a_cluster_is_identified_by_two_of_its_nodes_or_by_its_only_node() {
        let build_view = |ids: &str| {
            let mut nodes = ids.chars().map(|id| ClusterNode { id: id.to_string(), ..ClusterNode::default() });
            ClusterView { myself: nodes.next().unwrap(), others: nodes.collect() }
        };
        for (earlier, later, expected) in
            [("abc", "xcb", true), ("abc", "axy", false), ("a", "xya", true), ("a", "x", false)]
        {
            assert_eq!(build_view(earlier).is_same_cluster(&build_view(later)), expected, "{earlier} {later}");
        }
    }

    #[test]
    fn the_nodes_for_a_migrating_slot_are_its_owner_and_its_target() {
        let slots = std::iter::once(0..=9).collect();
        assert_eq!(parse_view().find_nodes_for_slots(&slots).map(|node| &node.id).collect::<Vec<_>>(), ["aa", "cc"]);
    }
}
