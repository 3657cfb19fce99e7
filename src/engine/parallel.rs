//! Runs blocking calls concurrently, so that waiting for many splits or pipelines takes no longer than for one.

use crate::error::Result;
use crate::spans;

/// Calls `task` for each item on its own thread, and waits for all calls. Returns the first error in item order.
/// The last item runs on the calling thread, so a single item starts no thread.
pub fn map_items_concurrently<T: Send, U: Send>(
    items: impl IntoIterator<Item = T>,
    task: impl Fn(T) -> Result<U> + Sync,
) -> Result<Vec<U>> {
    let mut items = Vec::from_iter(items);
    let Some(last_item) = items.pop() else { return Ok(Vec::new()) };
    std::thread::scope(|scope| {
        let threads: Vec<_> = items.into_iter().map(|item| scope.spawn(spans::propagate_span(|| task(item)))).collect();
        let last_result = task(last_item);
        let results = threads.into_iter().map(|thread| thread.join().expect("a worker thread panicked"));
        results.chain([last_result]).collect()
    })
}
