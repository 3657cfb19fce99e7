//! Scans the keyspace of one node.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::batch::{Completion, ReadReason, create_completion_guard};
use super::node::Node;
use super::patterns::build_scan_pattern;
use super::rescan_limit::ScanId;
use super::router::Router;
use crate::error::Result;
use crate::ledger::manifest::ScanCursor;
use crate::redis::{Connection, Fingerprint};
use crate::source::commands::SCAN;
use crate::source::config::ReadMode;
use crate::source::event::SourceEvent;

/// The initial and minimum `COUNT`, unless the job sets `batch_size`.
const MIN_PAGE_SIZE: usize = 10;
/// The limits of `COUNT`. SCAN commands cannot be pipelined, so a high-latency node needs larger pages.
const MAX_LOW_LATENCY_PAGE_SIZE: usize = 1000;
const MAX_HIGH_LATENCY_PAGE_SIZE: usize = 4000;
/// `COUNT` grows while a SCAN takes less than this in addition to the round trip.
const FAST_SCAN_DURATION: Duration = Duration::from_millis(20);
/// `COUNT` shrinks when a SCAN takes more than this in addition to the round trip.
const SLOW_SCAN_DURATION: Duration = Duration::from_millis(200);
/// `COUNT` shrinks when a reply is larger than this, which only long keys cause.
const MAX_PAGE_BYTES: usize = 2 << 20;
const PAGE_GROWTH_FACTOR: usize = 4;
/// Under a rate limit, `COUNT` stops growing at this fraction of a second's rows, so that the cursor advances with
/// the rows.
const RATE_LIMITED_PAGES_PER_SECOND: u64 = 20;
/// The next SCAN waits while two pages of keys are queued, and at least this many.
const MIN_BACKLOG_KEYS: usize = 100;

/// A SCAN page whose keys may still be in flight.
struct PendingPage {
    completion: Completion,
    progress: Progress,
}

#[derive(Clone, Copy)]
struct Progress {
    /// `None` at the end of the scan.
    next_cursor: Option<u64>,
    /// The approximate number of keys that Redis examined.
    key_count: u64,
}

struct Scanner<'a> {
    router: &'a Router,
    node: &'a Node,
    id: ScanId,
    /// The digest that is stored with the cursor, or `None` if this scan cannot be resumed.
    fingerprint_digest: Option<u64>,
    pattern: Vec<u8>,
    page_size: usize,
    pending_pages: VecDeque<PendingPage>,
}

/// Queues every key of `node`, waits until all are sent, and returns the node's fingerprint after that.
/// `initial_fingerprint` must have been read on `connection`.
pub async fn scan_node(
    router: &Router,
    node: &Node,
    connection: &mut Connection,
    initial_fingerprint: &Fingerprint,
) -> Result<Fingerprint> {
    let config = &router.state.config;
    // A streaming job needs a pass that started after its feed was opened, so it never resumes from a cursor.
    let is_resumable = config.read_mode != ReadMode::Streaming;
    let mut scanner = Scanner {
        router,
        node,
        id: ScanId { address: node.endpoint.address.clone(), slots: initial_fingerprint.get_slots() },
        fingerprint_digest: if is_resumable { initial_fingerprint.compute_digest() } else { None },
        pattern: build_scan_pattern(&config.pipeline.tables),
        page_size: config.pipeline.source.batch_size.unwrap_or(MIN_PAGE_SIZE),
        pending_pages: VecDeque::new(),
    };
    let mut next_cursor = scanner.get_start_cursor();
    if next_cursor == Some(0) {
        router.rescan_limit.borrow_mut().start_scan(&scanner.id, Instant::now())?;
    }
    while let Some(cursor) = next_cursor {
        next_cursor = scanner.scan_page(connection, cursor).await?;
        if let Some(progress) = scanner.pop_completed_pages() {
            connection.keep_alive_during(scanner.report_progress(progress)).await;
        }
    }
    connection.keep_alive_during(scanner.wait_for_pending_pages()).await;
    node.read_fingerprint(connection).await
}

impl Scanner<'_> {
    /// Returns the stored cursor if it has the same fingerprint, and otherwise 0. `None` means that the stored scan
    /// has finished.
    fn get_start_cursor(&self) -> Option<u64> {
        match self.router.state.cursors.borrow().get(&self.id.address.to_string()) {
            Some(stored) if Some(stored.fingerprint) == self.fingerprint_digest => stored.next,
            Some(_) | None => Some(0),
        }
    }

    /// Sends one SCAN, queues its keys, and waits for queue capacity. Returns the next cursor, if there is one.
    async fn scan_page(&mut self, connection: &mut Connection, cursor: u64) -> Result<Option<u64>> {
        let sent_at = Instant::now();
        let mut command = SCAN.to_cmd();
        command.arg(cursor).arg("MATCH").arg(&self.pattern).arg("COUNT").arg(self.page_size);
        // The reply is `[cursor, [key, …]]`.
        let reply = connection.call(&command).await?;
        let scan_duration = sent_at.elapsed().saturating_sub(self.node.round_trip_time);
        let Some(returned_cursor) = reply.parse_number::<u64>(1) else {
            return Err(self.node.endpoint.convert_error_reply(b"the SCAN reply has no cursor"));
        };
        let next_cursor = (returned_cursor != 0).then_some(returned_cursor);
        let key_indexes = reply.get_element_range(2);
        let key_count = key_indexes.len();

        let (guard, completion) = create_completion_guard();
        let progress = Progress { next_cursor, key_count: self.page_size as u64 };
        self.pending_pages.push_back(PendingPage { completion, progress });
        self.adjust_page_size(scan_duration, key_count, reply.size_bytes());
        self.router.route_keys(key_indexes.map(|index| reply.get_shared_bytes(index)), ReadReason::Scan, &guard);
        drop(guard);
        let max_queued_keys = (2 * key_count).max(MIN_BACKLOG_KEYS);
        let nodes = std::slice::from_ref(self.node);
        connection.keep_alive_during(self.router.wait_for_capacity(nodes, ReadReason::Scan, max_queued_keys)).await;
        Ok(next_cursor)
    }

    fn adjust_page_size(&mut self, scan_duration: Duration, key_count: usize, reply_bytes: usize) {
        let config = &self.router.state.config;
        if config.pipeline.source.batch_size.is_some() {
            return;
        }
        let is_rate_limited =
            config.env.rows_per_second.is_some_and(|limit| key_count as u64 > limit / RATE_LIMITED_PAGES_PER_SECOND);
        if scan_duration > SLOW_SCAN_DURATION || reply_bytes > MAX_PAGE_BYTES {
            self.page_size = (self.page_size / 2).max(MIN_PAGE_SIZE);
        } else if scan_duration < FAST_SCAN_DURATION
            && !is_rate_limited
            && reply_bytes * PAGE_GROWTH_FACTOR <= MAX_PAGE_BYTES
        {
            let max_page_size =
                if self.node.has_high_latency() { MAX_HIGH_LATENCY_PAGE_SIZE } else { MAX_LOW_LATENCY_PAGE_SIZE };
            self.page_size = (self.page_size * PAGE_GROWTH_FACTOR).min(max_page_size);
        }
    }

    /// Removes the completed pages before the first incomplete one, so that a cursor is sent after its rows. Returns
    /// their combined progress.
    fn pop_completed_pages(&mut self) -> Option<Progress> {
        let mut combined = None;
        let mut key_count = 0;
        while let Some(page) = self.pending_pages.pop_front_if(|page| page.completion.is_complete()) {
            key_count += page.progress.key_count;
            combined = Some(Progress { key_count, ..page.progress });
        }
        combined
    }

    async fn wait_for_pending_pages(&mut self) {
        while let Some(page) = self.pending_pages.pop_front() {
            page.completion.wait().await;
            self.report_progress(page.progress).await;
        }
    }

    async fn report_progress(&self, progress: Progress) {
        self.router.rescan_limit.borrow_mut().add_scanned_keys(&self.id, progress.key_count);
        let state = &self.router.state;
        if let Some(fingerprint) = self.fingerprint_digest {
            let cursor = ScanCursor { fingerprint, next: progress.next_cursor };
            state.cursors.borrow_mut().insert(self.id.address.to_string(), cursor);
            state.has_progressed.set(true);
        }
        let cursors = state.cursors.borrow().clone();
        state.send_event(SourceEvent::ScanProgress { cursors, key_count: progress.key_count }).await;
    }
}
