//! An open connection to a node, with the fingerprint that was read on it.

use super::connection::Connection;
use super::endpoint::Endpoint;
use super::fingerprint::Fingerprint;
use crate::error::Result;
use crate::slots::SlotSet;

pub struct Primary {
    pub connection: Connection,
    pub fingerprint: Fingerprint,
}

impl Primary {
    pub(super) async fn open(endpoint: Endpoint) -> Result<Self> {
        let mut connection = Connection::open(&endpoint).await?;
        let fingerprint = Fingerprint::read(&mut connection).await?;
        Ok(Self { connection, fingerprint })
    }

    pub fn endpoint(&self) -> &Endpoint {
        &self.connection.endpoint
    }

    pub(super) fn has_node_id(&self, id: &str) -> bool {
        self.fingerprint.cluster.as_ref().is_some_and(|view| view.myself.id == id)
    }

    pub(super) fn check_role(&self) -> Result<()> {
        if !self.fingerprint.replication.is_primary {
            return Err(self.endpoint().build_transient_error("is now a replica"));
        }
        Ok(())
    }

    /// Fails if the node's view has no owner for some of `slots`, as is the case after it has left the cluster.
    pub(super) fn check_slot_coverage(&self, slots: &SlotSet) -> Result<()> {
        let Some(view) = &self.fingerprint.cluster else { return Ok(()) };
        let unowned_slots = view.iter_nodes().fold(slots.clone(), |unowned, node| unowned.difference(&node.slots));
        if !unowned_slots.is_empty() {
            return Err(self
                .endpoint()
                .build_transient_error(format_args!("reports no owner of slots {unowned_slots}")));
        }
        Ok(())
    }
}
