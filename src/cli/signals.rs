//! Handles SIGTERM and SIGINT during `keyferry run`.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::signal::unix::{SignalKind, signal};

use super::output::ExitStatus;
use crate::engine::ShutdownSignal;
use crate::error::{Error, Result};
use crate::telemetry::stderr;

/// The time that a shutdown waits for the last commit. Exiting without that commit is as safe as a crash.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(10);

/// Requests `shutdown` on the first signal, and exits the process on the second or after [`SHUTDOWN_TIMEOUT`]. The
/// returned cell holds the exit status once a signal has arrived.
pub fn install_handlers(shutdown: &ShutdownSignal, is_streaming: bool) -> Result<Arc<OnceLock<ExitStatus>>> {
    let runtime = crate::build_runtime()?;
    let register_signal = |kind| {
        let _runtime = runtime.enter();
        signal(kind).map_err(|error| Error::fatal(format!("cannot handle signals: {error}")))
    };
    let mut sigterm = register_signal(SignalKind::terminate())?;
    let mut sigint = register_signal(SignalKind::interrupt())?;
    let mut receive_signal = async move || {
        tokio::select! {
            _ = sigterm.recv() => ExitStatus::Terminated,
            _ = sigint.recv() => ExitStatus::Interrupted,
        }
    };
    let exit_status = Arc::new(OnceLock::new());
    let shared_status = exit_status.clone();
    let shutdown = shutdown.clone();
    std::thread::spawn(move || {
        runtime.block_on(async {
            let signal_status = receive_signal().await;
            // A signal is the normal way to end a streaming job.
            let status = *shared_status.get_or_init(|| if is_streaming { ExitStatus::Success } else { signal_status });
            let deadline = tokio::time::Instant::now() + SHUTDOWN_TIMEOUT;
            stderr::begin_shutdown();
            tracing::info!("stopping after the next commit");
            shutdown.request();
            let _ = tokio::time::timeout_at(deadline, receive_signal()).await;
            tracing::warn!("stopping now; uncommitted records will be sent at the next start");
            std::process::exit(status as i32);
        });
    });
    Ok(exit_status)
}
