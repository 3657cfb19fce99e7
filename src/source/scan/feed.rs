//! Opens the best change feed that the servers and the ACL allow, and converts its pushes to invalidations.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use redis::{PushInfo, PushKind, Value, cmd};
use tracing::Instrument;

use super::invalidations::Invalidations;
use super::patterns::{build_prefix_pattern, list_disjoint_prefixes};
use crate::error::{Error, Result};
use crate::format::RedisType;
use crate::job::{ChangeFeed, Pipeline, Table};
use crate::redis::{Client, Endpoint};
use crate::spans;

const PING_INTERVAL: Duration = Duration::from_secs(1);
const NOTIFICATION_SETTING: &str = "notify-keyspace-events";
/// The event classes that every table needs: generic commands, expiry and eviction, and the classes of SET and the
/// STORE commands, which replace a key of any type and report it under the new type.
const COMMON_EVENT_CLASSES: &str = "gxe$lsz";

pub struct OpenFeed {
    pub feed: ChangeFeed,
    /// The reason why `feed` was chosen.
    pub reason: String,
    /// One client per endpoint, or none for [`ChangeFeed::Poll`]. Dropping them closes the feed.
    pub clients: Vec<Client>,
}

/// Returns the feed that a streaming job would use on `endpoints`, and the reason.
pub async fn choose_change_feed(pipeline: &Arc<Pipeline>, endpoints: &[&Endpoint]) -> Result<(ChangeFeed, String)> {
    let OpenFeed { feed, reason, .. } = open_feed(pipeline, endpoints, &Arc::new(Invalidations::new(pipeline))).await?;
    Ok((feed, reason))
}

/// Opens the configured feed, or the first one that works on all `endpoints`. Its keys are added to `invalidations`.
pub async fn open_feed(
    pipeline: &Pipeline,
    endpoints: &[&Endpoint],
    invalidations: &Arc<Invalidations>,
) -> Result<OpenFeed> {
    let configured_feed = pipeline.source.change_feed;
    let mut reasons = Vec::new();
    if configured_feed.is_some() {
        reasons.push("set by change_feed".to_owned());
    }
    for feed in [ChangeFeed::Tracking, ChangeFeed::Notifications] {
        if configured_feed.is_some_and(|configured_feed| configured_feed != feed) {
            continue;
        }
        let clients = endpoints.iter().map(|endpoint| {
            open_client(pipeline, endpoint, feed, invalidations.clone())
                .instrument(spans::create_node_span(&endpoint.address))
        });
        match try_join_all(clients).await {
            Ok(clients) => {
                if reasons.is_empty() {
                    reasons.push("the server and the user allow it".to_owned());
                }
                return Ok(OpenFeed { feed, reason: reasons.join("; "), clients });
            }
            Err(error) if error.is_retriable() => return Err(error),
            Err(error) if configured_feed.is_some() => {
                return Err(Error::fatal(format!("change_feed = {} cannot be used: {error}", feed.as_str())));
            }
            Err(error) => reasons.push(format!("no {}: {error}", feed.as_str())),
        }
    }
    Ok(OpenFeed { feed: ChangeFeed::Poll, reason: reasons.join("; "), clients: Vec::new() })
}

async fn open_client(
    pipeline: &Pipeline,
    endpoint: &Endpoint,
    feed: ChangeFeed,
    invalidations: Arc<Invalidations>,
) -> Result<Client> {
    // The callback runs as soon as a push arrives, regardless of backpressure, so the socket is always drained.
    let on_push = move |push| {
        handle_push(&invalidations, push);
        Ok::<_, Infallible>(())
    };
    let mut client = endpoint.open_push_client(on_push).await?;
    match feed {
        ChangeFeed::Tracking => enable_tracking(&mut client, pipeline).await?,
        ChangeFeed::Notifications => subscribe_to_notifications(&mut client, pipeline).await?,
        ChangeFeed::Poll => unreachable!("polling needs no connection"),
    }
    Ok(client)
}

/// Pings a feed's connection. Returns only if the connection is lost or times out.
pub async fn send_pings(mut client: Client) -> Result<()> {
    loop {
        tokio::time::sleep(PING_INTERVAL).await;
        // An error reply is not a failure, since it also shows that the connection works.
        client.query_pipeline(redis::pipe().cmd("PING")).await?;
    }
}

fn handle_push(invalidations: &Invalidations, push: PushInfo) {
    let mut data = push.data.into_iter();
    match push.kind {
        // The data is `[keys]`, or `[nil]` after a flush.
        PushKind::Invalidate => {
            let Some(Value::Array(keys)) = data.next() else {
                return invalidations.report_gap("a database has been flushed or reloaded");
            };
            for key in keys {
                if let Value::BulkString(key) = key {
                    invalidations.add_key(key);
                }
            }
        }
        // The data is `[pattern, channel, message]`.
        PushKind::PMessage => {
            if let (Some(Value::BulkString(channel)), Some(Value::BulkString(message))) = (data.nth(1), data.next())
                && let Some(key) = parse_changed_key(&channel, &message)
            {
                invalidations.add_key(key.to_vec());
            }
        }
        _ => {}
    }
}

/// Returns the key of a keyspace or keyevent notification, unless the event is not a change.
fn parse_changed_key<'a>(channel: &'a [u8], message: &'a [u8]) -> Option<&'a [u8]> {
    let channel_suffix = &channel[memchr::memchr(b':', channel)? + 1..];
    let (key, event) =
        if channel.starts_with(b"__keyspace") { (channel_suffix, message) } else { (message, channel_suffix) };
    // With the flag `m`, each read of a deleted key would cause another read.
    (event != b"keymiss").then_some(key)
}

async fn enable_tracking(client: &mut Client, pipeline: &Pipeline) -> Result<()> {
    let mut command = cmd("CLIENT");
    command.arg("TRACKING").arg("ON").arg("BCAST");
    for prefix in list_disjoint_prefixes(&pipeline.tables).into_iter().filter(|prefix| !prefix.is_empty()) {
        command.arg("PREFIX").arg(prefix);
    }
    client.query::<()>(&command).await?;
    // Redis limits the output buffers of subscribers only. Without the subscription, a suspended keyferry process
    // would exhaust the memory of Redis.
    let advice = "allow +subscribe and &__redis__:invalidate, so that Redis limits the feed's output buffer";
    match client.query::<()>(cmd("SUBSCRIBE").arg("__redis__:invalidate")).await {
        Err(error) if error.is_retriable() => return Err(error),
        Err(error) if pipeline.source.change_feed.is_none() => return Err(Error::fatal(format!("{error}; {advice}"))),
        Err(error) => tracing::warn!("{error}; {advice}"),
        Ok(()) => {}
    }
    Ok(())
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum ChannelKind {
    /// One channel per key, so the server filters by prefix.
    Keyspace,
    /// One channel per event.
    Keyevent,
}

async fn subscribe_to_notifications(client: &mut Client, pipeline: &Pipeline) -> Result<()> {
    let settings = client.query::<HashMap<String, String>>(cmd("CONFIG").arg("GET").arg(NOTIFICATION_SETTING)).await;
    let channel_kind = match settings {
        Ok(settings) => {
            let flags = settings.get(NOTIFICATION_SETTING).map_or("", String::as_str);
            choose_channel_kind(flags, &pipeline.tables).ok_or_else(|| {
                let address = &client.endpoint.address;
                Error::fatal(format!("{NOTIFICATION_SETTING} is {flags:?} at {address}; set it to \"KA\""))
            })?
        }
        Err(error) if error.is_retriable() || pipeline.source.change_feed.is_none() => return Err(error),
        Err(_) => {
            tracing::warn!(
                "{NOTIFICATION_SETTING} cannot be read; unless it has the flags K and A, changes wait for the next pass"
            );
            ChannelKind::Keyspace
        }
    };
    for pattern in list_channel_patterns(pipeline, channel_kind) {
        client.query::<()>(cmd("PSUBSCRIBE").arg(pattern)).await?;
    }
    Ok(())
}

/// Returns `None` if the `flags` of `notify-keyspace-events` do not report every change of `tables`.
fn choose_channel_kind(flags: &str, tables: &[Table]) -> Option<ChannelKind> {
    let table_classes = tables.iter().map(|table| get_event_class(table.row.redis_type));
    let mut required_classes = table_classes.chain(COMMON_EVENT_CLASSES.chars());
    if !flags.contains('A') && !required_classes.all(|class| flags.contains(class)) {
        None
    } else if flags.contains('K') {
        Some(ChannelKind::Keyspace)
    } else {
        flags.contains('E').then_some(ChannelKind::Keyevent)
    }
}

fn get_event_class(redis_type: RedisType) -> char {
    match redis_type {
        RedisType::String => '$',
        RedisType::Json => 'd',
        RedisType::List => 'l',
        RedisType::Set => 's',
        RedisType::SortedSet => 'z',
        RedisType::Hash(_) => 'h',
        RedisType::Stream => 't',
    }
}

fn list_channel_patterns(pipeline: &Pipeline, channel_kind: ChannelKind) -> Vec<Vec<u8>> {
    let db = pipeline.source.redis.db;
    match channel_kind {
        ChannelKind::Keyspace => list_disjoint_prefixes(&pipeline.tables)
            .into_iter()
            .map(|prefix| [format!("__keyspace@{db}__:").into_bytes(), build_prefix_pattern(prefix)].concat())
            .collect(),
        ChannelKind::Keyevent => vec![format!("__keyevent@{db}__:*").into_bytes()],
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;
    use crate::source::test_configs::{build_config, build_config_for_patterns};

    fn build_strings(texts: &[&str]) -> Vec<Value> {
        texts.iter().map(|text| Value::BulkString(text.as_bytes().to_vec())).collect()
    }

    fn apply_push(kind: PushKind, data: Vec<Value>) -> Invalidations {
        let invalidations = Invalidations::new(&build_config_for_patterns(&["*"]).pipeline);
        handle_push(&invalidations, PushInfo { kind, data });
        invalidations
    }

    #[track_caller]
    fn assert_keys(invalidations: &Invalidations, expected: &[&str]) {
        assert_eq!(invalidations.take_keys().keys, expected.iter().map(|key| key.as_bytes().to_vec()).collect());
        assert_eq!(invalidations.wait_for_gap().now_or_never(), None);
    }

    #[test]
    fn a_tracking_push_invalidates_its_keys() {
        let invalidations = apply_push(PushKind::Invalidate, vec![Value::Array(build_strings(&["a", "b"]))]);
        assert_keys(&invalidations, &["a", "b"]);
    }

    #[test]
    fn a_tracking_push_without_keys_is_a_gap() {
        assert!(apply_push(PushKind::Invalidate, vec![Value::Nil]).wait_for_gap().now_or_never().is_some());
    }

    #[test]
    fn a_notification_invalidates_the_key_in_its_channel_or_its_message() {
        for data in [["*", "__keyspace@0__:user:1", "set"], ["*", "__keyevent@0__:set", "user:1"]] {
            assert_keys(&apply_push(PushKind::PMessage, build_strings(&data)), &["user:1"]);
        }
    }

    #[test]
    fn a_key_miss_is_ignored_but_a_key_named_keymiss_is_not() {
        for (data, expected) in [
            (["*", "__keyspace@0__:user:1", "keymiss"], &[][..]),
            (["*", "__keyevent@0__:keymiss", "user:1"], &[]),
            (["*", "__keyspace@0__:keymiss", "set"], &["keymiss"]),
        ] {
            assert_keys(&apply_push(PushKind::PMessage, build_strings(&data)), expected);
        }
    }

    #[test]
    fn a_subscription_confirmation_is_ignored() {
        assert_keys(&apply_push(PushKind::PSubscribe, build_strings(&["__keyspace@0__:*", "1"])), &[]);
    }

    #[test]
    fn notification_flags_must_include_a_channel_kind_and_every_required_class() {
        let config = build_config("keys = \"user:*\", data_type = hash");
        for (flags, expected) in [
            ("AKE", Some(ChannelKind::Keyspace)),
            ("AE", Some(ChannelKind::Keyevent)),
            ("Kgxe$lszh", Some(ChannelKind::Keyspace)),
            ("Kgxe$lsz", None),
            ("Kgxeh", None),
            ("A", None),
            ("", None),
        ] {
            assert_eq!(choose_channel_kind(flags, &config.pipeline.tables), expected, "{flags}");
        }
    }

    #[test]
    fn only_keyspace_channels_are_filtered_by_prefix() {
        let pipeline = build_config_for_patterns(&[r"a\?:*"]).pipeline;
        assert_eq!(list_channel_patterns(&pipeline, ChannelKind::Keyspace), [br"__keyspace@0__:a\?:*"]);
        assert_eq!(list_channel_patterns(&pipeline, ChannelKind::Keyevent), [b"__keyevent@0__:*"]);
    }
}
