//! Reads the TTLs of hash fields for the schedule of a streaming job. Valkey finds expired fields by sampling, as it
//! does keys. Redis reclaims them on time, so it needs no probe.
//!
//! `HPTTL` takes field names, so the probe follows the read of the values.

use std::time::{Duration, Instant};

use bytes::Bytes;

use super::node::Node;
use super::protocol::{CommandWriter, ReplyCursor};
use super::router::Router;
use super::ttl_probe::check_permission;
use crate::redis::{Connection, Replies, Reply};
use crate::source::commands::HPTTL;
use crate::source::config::ReadMode;
use crate::source::row_batch::RowBatch;

pub struct FieldTtlProbe {
    keys: Vec<Bytes>,
    sent_at: Instant,
}

impl FieldTtlProbe {
    /// Sends one `HPTTL` for each hash in `rows`, if the node may have fields with a TTL.
    pub fn send(router: &Router, node: &Node, rows: &RowBatch, connection: &mut Connection) -> Option<Self> {
        let is_streaming = router.state.config.read_mode == ReadMode::Streaming;
        if !is_streaming || !node.fingerprint.samples_field_ttls || !node.may_have_ttls.get() || node.denies_hpttl.get()
        {
            return None;
        }
        // The rows do not show which keys were read from an importing slot, and ASKING has no effect on the others.
        let mut writer = CommandWriter { connection, asking: router.is_cluster() };
        let mut keys = Vec::new();
        for read in &rows.reads {
            let names = rows.list_field_names(read);
            if !names.is_empty() {
                let count = names.len().to_string();
                writer.send_command(HPTTL, &[&[&read.key[..], b"FIELDS", count.as_bytes()][..], &names].concat());
                keys.push(Bytes::copy_from_slice(&read.key));
            }
        }
        (!keys.is_empty()).then(|| Self { keys, sent_at: Instant::now() })
    }

    pub fn process_replies(self, router: &Router, node: &Node, replies: &Replies) {
        let mut cursor = ReplyCursor { asking: router.is_cluster(), ..ReplyCursor::new(replies) };
        for key in &self.keys {
            let reply_index = cursor.take_reply();
            if let Reply::Error(error_reply) = replies.get(reply_index) {
                // A key that has moved or changed its type is invalidated.
                check_permission(node, &node.denies_hpttl, HPTTL, error_reply);
            } else if let Some(ttl) = find_shortest_ttl(replies, reply_index) {
                router.ttl_schedule.borrow_mut().add_field_ttl(key, ttl, self.sent_at);
            }
        }
    }
}

fn find_shortest_ttl(replies: &Replies, reply_index: usize) -> Option<Duration> {
    let parse_ttl = |index| match replies.parse_number::<i64>(index)? {
        // The field may have expired since its value was read.
        -2 => Some(Duration::ZERO),
        millis => u64::try_from(millis).ok().map(Duration::from_millis),
    };
    replies.get_element_range(reply_index).filter_map(parse_ttl).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_shortest_ttl_is_found_and_a_missing_field_is_due_at_once() {
        for (wire, expected_millis) in
            [("*3\r\n:-1\r\n:900\r\n:500\r\n", Some(500)), ("*2\r\n:900\r\n:-2\r\n", Some(0)), ("*1\r\n:-1\r\n", None)]
        {
            let replies = Replies::parse(wire.as_bytes(), 1);
            assert_eq!(find_shortest_ttl(&replies, 0), expected_millis.map(Duration::from_millis), "{wire}");
        }
    }
}
