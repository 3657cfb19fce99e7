//! Polls the nodes for changes that no feed reports: swapped databases, a new role, and moved slots.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use super::invalidations::Invalidations;
use super::router::Router;
use crate::error::Result;
use crate::redis::{Deployment, Fingerprint, KEEP_ALIVE_INTERVAL};
use crate::source::event::SourceEvent;

const CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// Reports the node's status, and a feed gap when keys migrate or a database is flushed. Fails when the node's dataset
/// changes.
pub async fn monitor_node(router: Rc<Router>, node_index: usize, invalidations: Arc<Invalidations>) -> Result<()> {
    sleep(CHECK_INTERVAL).await;
    let node = &router.nodes[node_index];
    let mut connection = node.open_connection().await?;
    let mut previous = node.fingerprint.clone();
    loop {
        let current = node.read_fingerprint(&mut connection).await?;
        apply_fingerprint(&router, node_index, &current)?;
        if !current.has_same_topology(&previous) {
            invalidations.report_gap("keys have migrated between nodes");
        }
        if current.flush_hash != previous.flush_hash {
            invalidations.report_gap("a database has been flushed");
        }
        let report_and_wait = async {
            if node.checks_dataset {
                router.state.send_event(SourceEvent::NodeObserved(current.to_dataset(&node.endpoint))).await;
            }
            sleep(CHECK_INTERVAL).await;
        };
        connection.keep_alive_during(report_and_wait).await;
        previous = current;
    }
}

/// Keeps the node's swap detector watching an unchanged key. Returns immediately if the node has no detector.
pub async fn monitor_swaps(router: Rc<Router>, node_index: usize) -> Result<()> {
    let Some(detector) = &router.nodes[node_index].swap_detector else { return Ok(()) };
    loop {
        sleep(KEEP_ALIVE_INTERVAL).await;
        detector.lock().await.check_not_swapped().await?;
    }
}

/// Updates the router's slot map. Fails if some of the instance's slots are on a node outside the session.
pub fn apply_fingerprint(router: &Router, node_index: usize, fingerprint: &Fingerprint) -> Result<()> {
    router.update_slots(node_index, fingerprint);
    let Some(cluster_view) = &fingerprint.cluster else { return Ok(()) };
    for holder in cluster_view.find_nodes_for_slots(&router.state.config.slots) {
        let mut session_views = router.nodes.iter().filter_map(|node| node.fingerprint.cluster.as_ref());
        if session_views.all(|view| view.myself.id != holder.id) {
            let endpoint = &router.nodes[node_index].endpoint;
            let change = format!("reports that slots have moved to {}:{}", holder.ip, holder.port);
            return Err(endpoint.build_transient_error(change));
        }
    }
    Ok(())
}

/// Fails when the sentinels report another primary. Returns immediately if the deployment has no sentinels.
pub async fn monitor_sentinels(router: Rc<Router>, deployment: Rc<Deployment>) -> Result<()> {
    if !deployment.has_sentinels() {
        return Ok(());
    }
    loop {
        sleep(CHECK_INTERVAL).await;
        deployment.check_sentinel_primary(&router.nodes[0].endpoint).await?;
    }
}
