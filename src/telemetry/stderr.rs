//! Writes to standard error on a thread of its own, so that a full pipe cannot block a shutdown.

use std::io::Write;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use crossbeam_channel::{SendTimeoutError, Sender};

use super::progress;

/// How long a write may block during a shutdown.
const WRITE_TIMEOUT: Duration = Duration::from_secs(1);

static IS_SHUTTING_DOWN: AtomicBool = AtomicBool::new(false);
/// Whether the last write during the shutdown has timed out. Further writes then do not wait.
static IS_BLOCKED: AtomicBool = AtomicBool::new(false);

/// The channel has no buffer, so a send ends only after the previous text is written.
static SENDER: LazyLock<Sender<Vec<u8>>> = LazyLock::new(|| {
    let (sender, receiver) = crossbeam_channel::bounded::<Vec<u8>>(0);
    std::thread::spawn(move || {
        for text in receiver.iter().filter(|text| !text.is_empty()) {
            // A closed pipe must not stop a job.
            let _ = progress::suspend_bar(|| std::io::stderr().write_all(&text));
        }
    });
    sender
});

/// Returns once `text` is written. After [`begin_shutdown`], it discards `text` if standard error is not being read.
pub fn write_text(text: Vec<u8>) {
    send_to_writer(text);
    send_to_writer(Vec::new());
}

pub fn begin_shutdown() {
    IS_SHUTTING_DOWN.store(true, Ordering::Relaxed);
}

fn send_to_writer(mut text: Vec<u8>) {
    let timeout = if IS_BLOCKED.load(Ordering::Relaxed) { Duration::ZERO } else { WRITE_TIMEOUT };
    while let Err(SendTimeoutError::Timeout(unsent_text)) = SENDER.send_timeout(text, timeout) {
        if IS_SHUTTING_DOWN.load(Ordering::Relaxed) {
            return IS_BLOCKED.store(true, Ordering::Relaxed);
        }
        text = unsent_text;
    }
    IS_BLOCKED.store(false, Ordering::Relaxed);
}
