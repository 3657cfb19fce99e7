//! Closes librdkafka clients without blocking their owner.

use std::ops::Deref;

use crate::spans;

/// Owns a client, and closes it on a new thread when dropped. Closing takes at least 100 ms, and much longer if the
/// brokers are unavailable.
pub struct ClientHandle<T: Send + 'static>(Option<T>);

impl<T: Send> ClientHandle<T> {
    pub fn new(client: T) -> Self {
        Self(Some(client))
    }

    /// Closes the client on the current thread.
    pub fn close(mut self) {
        self.0 = None;
    }
}

impl<T: Send> Deref for ClientHandle<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("only `close` and `drop` remove the client")
    }
}

impl<T: Send> Drop for ClientHandle<T> {
    fn drop(&mut self) {
        if let Some(client) = self.0.take() {
            std::thread::spawn(spans::propagate_span(move || drop(client)));
        }
    }
}
