//! Runs one session after another, until the source has finished or an error is not retried.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::{Duration, Instant};

use tokio::task::LocalSet;

use super::rescan_limit::RescanLimit;
use super::session::run_session;
use super::state::SourceState;
use crate::error::Result;
use crate::redis::Deployment;
use crate::retry::RetryPolicy;
use crate::source::config::SourceConfig;
use crate::source::event::{EventSender, SourceEvent};

/// A session that lasts longer than this resets the `retry.timeout` timer, even if it had nothing to read.
const MIN_STABLE_SESSION_DURATION: Duration = Duration::from_secs(15);

/// Reads Redis as `config.read_mode` specifies, and reconnects after retriable errors.
pub async fn run_source(config: SourceConfig, sender: Box<dyn EventSender>) -> Result<()> {
    let mut deployment = Deployment::new(&config.pipeline.source.redis)?;
    let mut retry_policy = RetryPolicy::new(config.env.retry_timeout);
    if config.has_connected {
        retry_policy.mark_connected();
    }
    let rescan_limit = Rc::new(RefCell::new(RescanLimit::new(config.env.retry_timeout)));
    let state = Rc::new(SourceState::new(config, sender));
    let _cancel_guard = state.sent_lists.create_cancel_guard();
    loop {
        let session = async {
            let primaries = deployment.connect_primaries(&state.config.slots).await?;
            retry_policy.mark_connected();
            let started_at = Instant::now();
            let result = run_session(&state, &rescan_limit, primaries, deployment.clone()).await;
            if state.has_progressed.take() || started_at.elapsed() > MIN_STABLE_SESSION_DURATION {
                retry_policy.mark_progress();
            }
            result
        };
        // Dropping the `LocalSet` cancels the session's tasks, which closes their connections.
        let Err(error) = LocalSet::new().run_until(session).await else { return Ok(()) };
        state.sent_lists.finish_sends().await?;
        rescan_limit.borrow_mut().set_cause(&error);
        let delay = retry_policy.get_delay(error)?;
        state.send_event(SourceEvent::Reconnecting).await;
        tokio::time::sleep(delay).await;
    }
}
