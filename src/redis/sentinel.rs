//! Queries the sentinels for the address of the primary.

use std::collections::HashMap;
use std::time::Duration;

use futures_util::stream::{FuturesUnordered, StreamExt};
use redis::cmd;
use tokio::time::{Instant, timeout_at};

use super::endpoint::Endpoint;
use crate::error::{Cause, Error, Result};
use crate::job::{Address, RedisConfig, SentinelConfig};
use crate::text::quote;

/// How long the other sentinels may take after the first successful response.
const GRACE_PERIOD: Duration = Duration::from_millis(300);

/// One sentinel's view of the primary. The order of the fields makes the newest configuration the greatest.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SentinelResponse {
    config_epoch: u64,
    pub primary_address: Address,
    /// Only the leader of a failover reports it.
    pub is_failing_over: bool,
    /// It includes the replicas that are down.
    pub replica_count: u64,
}

/// Queries all sentinels concurrently, and returns the newest configuration.
pub async fn query_primary(
    config: &RedisConfig,
    sentinel: &SentinelConfig,
    endpoint: &Endpoint,
) -> Result<SentinelResponse> {
    let mut queries: FuturesUnordered<_> =
        config.seeds.iter().map(|address| query_sentinel(config, sentinel, endpoint, address)).collect();
    let mut best = queries.next().await.expect("`seeds` is never empty");
    while best.is_err()
        && let Some(other) = queries.next().await
    {
        best = choose_response(best, other);
    }
    let deadline = Instant::now() + GRACE_PERIOD;
    while let Ok(Some(other)) = timeout_at(deadline, queries.next()).await {
        best = choose_response(best, other);
    }
    best
}

/// Prefers the newer configuration, then any success, then a fatal error, which the operator must act on.
fn choose_response(best: Result<SentinelResponse>, other: Result<SentinelResponse>) -> Result<SentinelResponse> {
    match (best, other) {
        (Ok(best), Ok(other)) => Ok(best.max(other)),
        (Ok(response), Err(_)) | (Err(_), Ok(response)) => Ok(response),
        (Err(best), Err(other)) => Err(if best.is_retriable() { other } else { best }),
    }
}

/// A sentinel without its own configured credentials is sent those of the data nodes, but only if it requires any.
async fn query_sentinel(
    config: &RedisConfig,
    sentinel: &SentinelConfig,
    endpoint: &Endpoint,
    address: &Address,
) -> Result<SentinelResponse> {
    let query_with = async |credentials| {
        fetch_response(&endpoint.to_sentinel(address.clone(), credentials), &sentinel.master_name).await
    };
    let result = match query_with(sentinel.credentials.clone().unwrap_or_default()).await {
        Err(error) if sentinel.credentials.is_none() && error.cause == Some(Cause::RedisAuthRequired) => {
            query_with(config.credentials.clone()).await
        }
        result => result,
    };
    let name = quote(&sentinel.master_name);
    let response = result.map_err(|error| error.with_context(format_args!("querying the sentinels for {name}")))?;
    response.ok_or_else(|| Error::fatal(format!("the sentinel at {address} returned no address for {name}")))
}

/// Returns `None` if the replies lack the address or the epoch.
async fn fetch_response(endpoint: &Endpoint, master_name: &str) -> Result<Option<SentinelResponse>> {
    let mut client = endpoint.open_client().await?;
    let state: HashMap<String, String> = client.query(cmd("SENTINEL").arg("MASTER").arg(master_name)).await?;
    // On the leader of a failover, SENTINEL MASTER has the old address until every replica follows the new primary.
    let address: Option<(String, u16)> =
        client.query(cmd("SENTINEL").arg("GET-MASTER-ADDR-BY-NAME").arg(master_name)).await?;
    let Some((host, port)) = address else { return Ok(None) };
    let parse_number = |name: &str| state.get(name)?.parse().ok();
    Ok(parse_number("config-epoch").map(|config_epoch| SentinelResponse {
        config_epoch,
        primary_address: Address { host, port },
        is_failing_over: state.get("flags").is_some_and(|flags| flags.contains("failover_in_progress")),
        replica_count: parse_number("num-slaves").unwrap_or(0),
    }))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::ErrorKind;

    fn build_response(config_epoch: u64, port: u16) -> Result<SentinelResponse> {
        let primary_address = Address { host: "localhost".to_owned(), port };
        Ok(SentinelResponse { config_epoch, primary_address, is_failing_over: false, replica_count: 1 })
    }

    #[test]
    fn the_newest_configuration_is_chosen_in_either_order() {
        assert_eq!(choose_response(build_response(1, 7001), build_response(2, 7000)).unwrap().config_epoch, 2);
        assert_eq!(choose_response(build_response(2, 7000), build_response(1, 7001)).unwrap().config_epoch, 2);
    }

    #[test]
    fn a_response_is_preferred_to_any_error() {
        for error in [Error::unavailable("timeout"), Error::fatal("wrong password")] {
            assert!(choose_response(Err(error.clone()), build_response(1, 7000)).is_ok());
            assert!(choose_response(build_response(1, 7000), Err(error)).is_ok());
        }
    }

    #[test]
    fn a_fatal_error_is_preferred_to_a_retriable_error() {
        let fatal = Error::fatal("wrong password");
        let retriable = Error::unavailable("timeout");
        assert_eq!(choose_response(Err(fatal.clone()), Err(retriable.clone())).unwrap_err().kind, ErrorKind::Fatal);
        assert_eq!(choose_response(Err(retriable), Err(fatal)).unwrap_err().kind, ErrorKind::Fatal);
    }
}
