//! Reads the TTLs of a request's keys for the schedule of a streaming job, if the database has any.
//!
//! A probe precedes the reads of the values. A TTL that is set after it causes an invalidation, and so another probe.

use std::cell::Cell;
use std::time::{Duration, Instant};

use super::batch::{KeyBatch, ReadOptions, ReadReason};
use super::node::Node;
use super::protocol::{CommandWriter, ReplyCursor, is_no_rows_error};
use super::request::TableRequest;
use super::router::Router;
use crate::redis::{Connection, ErrorCode, Replies, Reply, may_have_ttls};
use crate::source::commands::{Command, LATE_EXPIRY_EFFECT, PTTL};
use crate::source::config::ReadMode;

#[derive(Clone, Copy)]
pub enum TtlProbe {
    /// One `INFO keyspace`, which confirms that the database still has no TTL.
    Database,
    /// One `PTTL` per key.
    Keys { sent_at: Instant },
}

impl TtlProbe {
    /// Sends the probe for `requests`, if they need one.
    pub fn send(router: &Router, node: &Node, requests: &[TableRequest], connection: &mut Connection) -> Option<Self> {
        if router.state.config.read_mode != ReadMode::Streaming || node.denies_pttl.get() {
            return None;
        }
        let mut batches = iter_probed_batches(router, requests).peekable();
        batches.peek()?;
        if !node.may_have_ttls.get() {
            connection.send_args(&[b"INFO", b"keyspace"], std::iter::empty());
            return Some(Self::Database);
        }
        for batch in batches {
            let mut writer = CommandWriter { connection, asking: batch.options.asking };
            batch.keys.iter().for_each(|key| writer.send_command(PTTL, &[key]));
        }
        Some(Self::Keys { sent_at: Instant::now() })
    }

    pub fn process_replies(self, router: &Router, node: &Node, requests: &[TableRequest], replies: &Replies) {
        match self {
            Self::Keys { sent_at } => schedule_keys(router, node, requests, replies, sent_at),
            Self::Database if may_have_ttls(replies.get_bytes(0), router.state.config.pipeline.source.redis.db) => {
                node.may_have_ttls.set(true);
                for batch in iter_probed_batches(router, requests) {
                    router.route_batch(KeyBatch {
                        keys: batch.keys.clone(),
                        reason: ReadReason::Invalidation,
                        options: ReadOptions::default(),
                        ..batch.clone_without_keys()
                    });
                }
            }
            Self::Database => {}
        }
    }
}

/// Returns the batches whose keys get a tombstone when they expire.
fn iter_probed_batches<'a>(router: &'a Router, requests: &'a [TableRequest]) -> impl Iterator<Item = &'a KeyBatch> {
    let batches = requests.iter().map(|request| &request.batch);
    batches.filter(|batch| !batch.keys.is_empty() && router.state.get_table(batch.table_index).forward_deletes)
}

fn schedule_keys(router: &Router, node: &Node, requests: &[TableRequest], replies: &Replies, sent_at: Instant) {
    let mut schedule = router.ttl_schedule.borrow_mut();
    let mut cursor = ReplyCursor::new(replies);
    for batch in iter_probed_batches(router, requests) {
        cursor.asking = batch.options.asking;
        for key in &batch.keys {
            let reply_index = cursor.take_reply();
            match replies.get(reply_index) {
                // The read of the value gets the same redirect or outage, and is repeated with another probe.
                Reply::Error(error_reply) => check_permission(node, &node.denies_pttl, PTTL, error_reply),
                // The reply is negative if the key has no TTL or does not exist.
                _ => schedule.update_key(key, replies.parse_number(reply_index).map(Duration::from_millis), sent_at),
            }
        }
    }
}

/// If `error_reply` shows that the node does not allow `command`, sets `is_denied` and logs one warning.
pub fn check_permission(node: &Node, is_denied: &Cell<bool>, command: Command, error_reply: &[u8]) {
    let is_rejected = matches!(ErrorCode::from_reply(error_reply), ErrorCode::NoPermission | ErrorCode::Other);
    if is_rejected && !is_no_rows_error(error_reply) && !is_denied.replace(true) {
        let error = node.endpoint.convert_error_reply(error_reply);
        tracing::warn!("{error}; {LATE_EXPIRY_EFFECT}, unless you allow +{}", command.acl_name);
    }
}
