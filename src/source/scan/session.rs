//! Spawns the tasks of one session. The first task that fails ends the session.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use tokio::sync::mpsc;
use tracing::Instrument;

use super::feed::{self, OpenFeed};
use super::invalidations::Invalidations;
use super::node::Node;
use super::queue::MAX_LARGE_KEY_WORKERS;
use super::rescan_limit::RescanLimit;
use super::router::Router;
use super::state::SourceState;
use super::{forwarder, large_key, pass, reader, topology_monitor};
use crate::error::{Error, Result};
use crate::job::{Address, ChangeFeed};
use crate::redis::{Connection, Deployment, Primary};
use crate::source::config::ReadMode;
use crate::source::event::SourceEvent;
use crate::spans;

struct Session {
    router: Rc<Router>,
    deployment: Rc<Deployment>,
    invalidations: Arc<Invalidations>,
    error_sender: mpsc::UnboundedSender<Error>,
}

/// Reads from `primaries` until the source has finished or a task fails. It must run in a `LocalSet`.
pub async fn run_session(
    state: &Rc<SourceState>,
    rescan_limit: &Rc<RefCell<RescanLimit>>,
    primaries: Vec<Primary>,
    deployment: Deployment,
) -> Result<()> {
    let mut nodes = Vec::new();
    let mut connections = Vec::new();
    for Primary { mut connection, fingerprint } in primaries {
        nodes.push(Node::new(&mut connection, fingerprint, &state.config).await?);
        connections.push(connection);
    }
    let (error_sender, mut errors) = mpsc::unbounded_channel();
    let session = Session {
        router: Rc::new(Router::new(state.clone(), rescan_limit.clone(), nodes)),
        deployment: Rc::new(deployment),
        invalidations: Arc::new(Invalidations::new(&state.config.pipeline)),
        error_sender,
    };
    for (node_index, connection) in connections.into_iter().enumerate() {
        session.spawn_node_tasks(node_index, connection);
    }
    session.spawn(topology_monitor::monitor_sentinels(session.router.clone(), session.deployment.clone()));
    tokio::select! {
        biased;
        Some(error) = errors.recv() => Err(error),
        result = session.run_passes() => result,
    }
}

impl Session {
    fn spawn_node_tasks(&self, node_index: usize, reader_connection: Connection) {
        let router = &self.router;
        let address = &router.nodes[node_index].endpoint.address;
        self.spawn_for_node(address, reader::run_reader(router.clone(), node_index, reader_connection));
        let monitor = topology_monitor::monitor_node(router.clone(), node_index, self.invalidations.clone());
        self.spawn_for_node(address, monitor);
        self.spawn_for_node(address, topology_monitor::monitor_swaps(router.clone(), node_index));
        for _ in 0..MAX_LARGE_KEY_WORKERS {
            self.spawn_for_node(address, large_key::run_worker(router.clone(), node_index));
        }
    }

    async fn run_passes(&self) -> Result<()> {
        let router = &self.router;
        // The feed is opened before the first pass, so that a change is either reported by the feed or made before
        // the pass reads its key.
        let is_streaming = router.state.config.read_mode == ReadMode::Streaming;
        let feed = if is_streaming { Some(self.start_feed().await?) } else { None };
        let datasets = router.list_datasets(router.nodes.iter().map(|node| &node.fingerprint));
        router.state.send_event(SourceEvent::Connected { datasets, feed }).await;
        let Some(feed) = feed else { return pass::run_pass(router, &self.deployment).await };
        self.spawn(forwarder::forward_invalidations(router.clone(), self.invalidations.clone()));
        pass::repeat_passes(router, &self.deployment, &self.invalidations, feed).await
    }

    /// Opens a change feed on every node, and keeps it open until the session ends.
    async fn start_feed(&self) -> Result<ChangeFeed> {
        let pipeline = &self.router.state.config.pipeline;
        let endpoints: Vec<_> = self.router.nodes.iter().map(|node| &node.endpoint).collect();
        let OpenFeed { feed, reason, clients } = feed::open_feed(pipeline, &endpoints, &self.invalidations).await?;
        self.router.create_all_nodes_span().in_scope(|| tracing::info!("change feed: {} ({reason})", feed.as_str()));
        for (endpoint, client) in endpoints.iter().zip(clients) {
            self.spawn_for_node(&endpoint.address, feed::send_pings(client));
        }
        Ok(feed)
    }

    fn spawn_for_node(&self, address: &Address, task: impl Future<Output = Result<()>> + 'static) {
        self.spawn(task.instrument(spans::create_node_span(address)));
    }

    /// Spawns `task` on this thread, so it stays in the pipeline span that the thread has entered.
    fn spawn(&self, task: impl Future<Output = Result<()>> + 'static) {
        let error_sender = self.error_sender.clone();
        tokio::task::spawn_local(async move {
            if let Err(error) = task.await {
                // The send fails only if the session has already ended.
                let _ = error_sender.send(error);
            }
        });
    }
}
