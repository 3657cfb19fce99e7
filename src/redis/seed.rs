//! Chooses the server from which the topology is read. An address alone does not identify a cluster, because another
//! server may take it over.

use std::time::Duration;

use futures_util::stream::{self, StreamExt};
use tokio::time::{Instant, timeout_at};

use super::cluster::ClusterView;
use super::endpoint::Endpoint;
use super::primary::Primary;
use crate::error::{Error, ErrorKind, Result};
use crate::job::{Address, RedisConfig};
use crate::slots::SlotSet;

/// This many servers are queried concurrently.
const MAX_CONCURRENT_SEED_COUNT: usize = 6;
/// How long the other configured seeds may take after the first usable one, to show that they are in the same cluster.
const GRACE_PERIOD: Duration = Duration::from_millis(500);

/// The cluster that a deployment has last connected to.
#[derive(Clone)]
pub struct KnownCluster {
    pub view: ClusterView,
    /// They serve as seeds, so that all configured seeds can be replaced.
    pub addresses: Vec<Address>,
}

/// Connects to the standalone server, or to a configured cluster node whose view covers `slots`.
pub async fn connect_first_seed(config: &RedisConfig, endpoint: &Endpoint, slots: &SlotSet) -> Result<Primary> {
    let connect = async |address: Address| {
        let seed = Primary::open(endpoint.with_address(address)).await?;
        if config.requires_cluster {
            get_view(&seed)?;
        }
        seed.check_slot_coverage(slots).map(|()| seed)
    };
    let mut attempts = stream::iter(config.seeds.clone()).map(connect).buffer_unordered(MAX_CONCURRENT_SEED_COUNT);
    let mut errors = Vec::new();
    let seed = loop {
        match attempts.next().await {
            Some(Ok(seed)) => break seed,
            Some(Err(error)) => errors.push(error),
            None => return Err(choose_error(errors)),
        }
    };
    let deadline = Instant::now() + GRACE_PERIOD;
    while let Ok(Some(result)) = timeout_at(deadline, attempts.next()).await {
        if let Ok(other) = result
            && !get_view(&seed)?.is_same_cluster(get_view(&other)?)
        {
            let [left, right] = [&seed, &other].map(|seed| &seed.endpoint().address);
            return Err(Error::unavailable(format!(
                "{left} and {right} are in different clusters: list the nodes of one cluster in `nodes`"
            )));
        }
    }
    Ok(seed)
}

/// Connects to a node of `known` whose view covers `slots`. If that cluster is gone, another one is accepted only at a
/// configured address, and a standalone server never is.
pub async fn reconnect_seed(
    config: &RedisConfig,
    endpoint: &Endpoint,
    known: &KnownCluster,
    slots: &SlotSet,
) -> Result<Primary> {
    let mut addresses = [&config.seeds[..], &known.addresses].concat();
    addresses.sort();
    addresses.dedup();
    fastrand::shuffle(&mut addresses);
    let connect = async |address: Address| {
        let is_configured = config.seeds.contains(&address);
        let seed = match Primary::open(endpoint.with_address(address)).await {
            // A server of another deployment may reject the credentials, which must not stop the job.
            Err(error) if !is_configured && !error.is_retriable() => {
                return Err(error.with_kind(ErrorKind::Unavailable));
            }
            result => result?,
        };
        let is_member = known.view.is_same_cluster(get_view(&seed)?);
        if !is_member && !is_configured {
            return Err(Error::unavailable(format!("Redis at {} is now in another cluster", seed.endpoint().address)));
        }
        seed.check_slot_coverage(slots).map(|()| (seed, is_member))
    };
    let mut attempts = stream::iter(addresses).map(connect).buffer_unordered(MAX_CONCURRENT_SEED_COUNT);
    let mut errors = Vec::new();
    let mut replacement = None;
    while let Some(result) = attempts.next().await {
        match result {
            Ok((seed, true)) => return Ok(seed),
            Ok((seed, false)) => replacement = Some(seed),
            Err(error) => errors.push(error),
        }
    }
    match replacement {
        // A server that is not ready may be a node of the known cluster.
        Some(seed) if errors.iter().all(|error| error.kind != ErrorKind::Transient) => {
            let address = &seed.endpoint().address;
            tracing::warn!("no node of the previous cluster responds; continuing with the new cluster at {address}");
            Ok(seed)
        }
        Some(_) | None => Err(choose_error(errors)),
    }
}

/// Fails for a standalone server. Like an unreachable one, it is retried only after a first successful connection.
fn get_view(seed: &Primary) -> Result<&ClusterView> {
    seed.fingerprint.cluster.as_ref().ok_or_else(|| {
        let address = &seed.endpoint().address;
        Error::unavailable(format!(
            "Redis at {address} is not a cluster node: correct the address, or set `mode = single` for a standalone \
             server"
        ))
    })
}

/// Prefers an error that the operator must act on, then that of a server that is not ready, and then the latest one.
fn choose_error(errors: Vec<Error>) -> Error {
    let error = errors.into_iter().max_by_key(|error| (!error.is_retriable(), error.kind == ErrorKind::Transient));
    error.expect("a deployment has at least one seed")
}
