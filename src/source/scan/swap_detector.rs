//! Tells a `SWAPDB` of other databases from one of the job's database, which `INFO` counts together.
//!
//! A swap aborts the transaction of a client that watches an existing key in either database. So a successful `EXEC`
//! proves that the database was not swapped since `WATCH`. A write to the watched key also aborts it, so an abort only
//! means that a swap in the same period may have been of this database.

use std::sync::Arc;

use bytes::Bytes;
use redis::cmd;

use crate::error::{Error, Result};
use crate::job::Pipeline;
use crate::redis::{Connection, Endpoint, Replies, Reply, parse_swap_count};
use crate::source::commands::{EXEC, MULTI, SCAN, UNWATCH, WATCH};

/// The `COUNT` of the `SCAN` that finds a key to watch.
const PAGE_SIZE: usize = 100;

pub struct SwapDetector {
    connection: Connection,
    pipeline: Arc<Pipeline>,
    /// Up to this call count of `SWAPDB`, no call during the session has swapped the database.
    verified_swap_count: u64,
    /// It existed when it was watched.
    watched_key: Option<Bytes>,
    /// It advances with each choice of a key, so that a frequently written key is not chosen again.
    cursor: u64,
    /// The server rejected a command of the last watch.
    is_denied: bool,
}

pub fn build_swap_error(endpoint: &Endpoint) -> Error {
    endpoint.build_transient_error("has had its databases swapped")
}

impl SwapDetector {
    /// `swap_count` is the call count at the start of the session.
    pub async fn open(endpoint: &Endpoint, pipeline: &Arc<Pipeline>, swap_count: u64) -> Result<Self> {
        let mut detector = Self {
            connection: Connection::open(endpoint).await?,
            pipeline: pipeline.clone(),
            verified_swap_count: swap_count,
            watched_key: None,
            cursor: 0,
            is_denied: false,
        };
        detector.check_not_swapped().await?;
        if detector.is_denied {
            tracing::warn!(
                "a SWAPDB of other databases at {} restarts the scan, unless you allow +watch +unwatch +multi +exec \
                 +exists",
                endpoint.address
            );
        }
        Ok(detector)
    }

    pub fn verified_swap_count(&self) -> u64 {
        self.verified_swap_count
    }

    /// Fails if the database may have been swapped since the last call. Replaces the watched key if it has changed.
    pub async fn check_not_swapped(&mut self) -> Result<()> {
        if let Some(key) = self.watched_key.take() {
            // The count is read before EXEC, so a successful EXEC covers every swap that it includes.
            self.send_swap_count_query();
            self.connection.send(&MULTI.to_cmd());
            self.connection.send(&EXEC.to_cmd());
            self.send_watch(&key);
            let replies = self.connection.read_replies(3).await?;
            let is_unchanged = replies.get(2) == Reply::Array(0);
            if is_unchanged {
                self.verified_swap_count = self.parse_swap_count(&replies, 0)?;
            }
            if self.confirm_watch().await? && is_unchanged {
                self.watched_key = Some(key);
                return Ok(());
            }
        }
        let key = self.find_key().await?;
        self.send_watch(&key);
        self.watched_key = self.confirm_watch().await?.then_some(key);
        Ok(())
    }

    fn send_swap_count_query(&mut self) {
        self.connection.send(cmd("INFO").arg("commandstats"));
    }

    fn parse_swap_count(&self, replies: &Replies, reply_index: usize) -> Result<u64> {
        self.connection.check_reply(replies, reply_index)?;
        Ok(parse_swap_count(replies.get_bytes(reply_index)))
    }

    fn send_watch(&mut self, key: &[u8]) {
        self.connection.send(&UNWATCH.to_cmd());
        self.connection.send(WATCH.to_cmd().arg(key));
        self.connection.send(cmd("EXISTS").arg(key));
        self.send_swap_count_query();
    }

    /// Reads the replies to [`Self::send_watch`], and returns whether an existing key is watched. Fails if there has
    /// been a swap that no watch covers.
    async fn confirm_watch(&mut self) -> Result<bool> {
        let replies = self.connection.read_replies(4).await?;
        if self.parse_swap_count(&replies, 3)? != self.verified_swap_count {
            return Err(build_swap_error(&self.connection.endpoint));
        }
        self.is_denied = (0..3).any(|index| matches!(replies.get(index), Reply::Error(_)));
        Ok(!self.is_denied && replies.parse_number(2) == Some(1))
    }

    /// Returns a key of the next page that has any, or an empty key. It prefers a table's key, which the ACL allows.
    async fn find_key(&mut self) -> Result<Bytes> {
        loop {
            let reply = self.connection.call(SCAN.to_cmd().arg(self.cursor).arg("COUNT").arg(PAGE_SIZE)).await?;
            self.cursor = reply.parse_number(1).unwrap_or(0);
            let mut keys: Vec<_> = reply.get_element_range(2).map(|index| reply.get_bytes(index)).collect();
            // A small database has only one page.
            fastrand::shuffle(&mut keys);
            let table_key = keys.iter().find(|key| self.pipeline.tables.iter().any(|table| table.pattern.matches(key)));
            match table_key.or(keys.first()) {
                Some(key) => return Ok(Bytes::copy_from_slice(key)),
                None if self.cursor == 0 => return Ok(Bytes::new()),
                None => {}
            }
        }
    }
}
