//! The queues of a node. Invalidated keys and the keys of a pass wait separately, so that neither starves the other.

use std::cell::{Cell, Ref, RefCell};
use std::collections::VecDeque;

use tokio::sync::Semaphore;

use super::batch::{KeyBatch, ReadReason};

/// The number of large keys of a node that are read concurrently.
pub const MAX_LARGE_KEY_WORKERS: usize = 4;
/// No more keys are requested for a reason while this many large keys are queued for it.
const MAX_QUEUED_LARGE_KEYS: usize = 10_000;
/// No more keys are requested for a queue while its keys have this size.
const MAX_QUEUED_KEY_BYTES: usize = 4 << 20;
/// The size of a key's reply in addition to its value.
const REPLY_OVERHEAD_BYTES: usize = 32;

/// The limits of a request that is being built.
pub struct RequestBudget {
    pub remaining_key_count: usize,
    pub max_reply_bytes: usize,
    /// The estimated size of the replies for the keys that were added so far.
    pub reply_bytes: usize,
}

impl RequestBudget {
    pub fn is_exhausted(&self) -> bool {
        self.remaining_key_count == 0 || self.reply_bytes >= self.max_reply_bytes
    }
}

/// Batches that wait for a node's reader.
#[derive(Default)]
pub struct KeyQueue {
    batches: RefCell<VecDeque<KeyBatch>>,
    key_count: Cell<usize>,
    key_bytes: Cell<usize>,
}

impl KeyQueue {
    pub fn has_capacity(&self, max_key_count: usize) -> bool {
        self.key_count.get() < max_key_count && self.key_bytes.get() < MAX_QUEUED_KEY_BYTES
    }

    pub fn is_empty(&self) -> bool {
        self.key_count.get() == 0
    }

    pub fn push(&self, batch: KeyBatch) {
        self.key_count.update(|count| count + batch.keys.len());
        self.key_bytes.update(|size_bytes| size_bytes + batch.measure_key_bytes());
        let mut batches = self.batches.borrow_mut();
        if batch.value_bytes.is_empty() {
            batches.push_back(batch);
        } else {
            // A batch with probed sizes is read first, while the sizes are still accurate.
            batches.push_front(batch);
        }
    }

    pub fn peek_front(&self) -> Option<Ref<'_, KeyBatch>> {
        Ref::filter_map(self.batches.borrow(), VecDeque::front).ok()
    }

    /// Removes keys from the first batch until `budget` is exhausted. A key without a probed size counts as
    /// `estimated_value_bytes`. A key whose probed size is a page or more is removed alone. Panics if the queue is empty.
    pub fn pop_keys(&self, budget: &mut RequestBudget, estimated_value_bytes: usize) -> KeyBatch {
        let mut batches = self.batches.borrow_mut();
        let front = batches.front_mut().expect("the queue is not empty");
        let mut key_count = 0;
        let is_single_key = front.starts_with_large_value();
        while key_count < front.keys.len()
            && !budget.is_exhausted()
            && (key_count == 0 || !(is_single_key || front.starts_with_large_value()))
        {
            // The commands repeat the key, so a long one makes the request as large as its replies.
            budget.reply_bytes += front.keys[key_count].len();
            budget.reply_bytes += front.value_bytes.pop_front().unwrap_or(estimated_value_bytes) + REPLY_OVERHEAD_BYTES;
            budget.remaining_key_count -= 1;
            key_count += 1;
        }
        let mut batch = front.clone_without_keys();
        if key_count == front.keys.len() {
            batch.keys = std::mem::take(&mut front.keys);
            batches.pop_front();
        } else {
            batch.keys.extend(front.keys.drain(..key_count));
        }
        self.key_count.update(|count| count - key_count);
        self.key_bytes.update(|size_bytes| size_bytes - batch.measure_key_bytes());
        batch
    }
}

/// A collection that exceeds one page. Its key stays in flight while it is queued.
pub struct LargeKey {
    /// It has exactly one key.
    pub batch: KeyBatch,
    /// The estimated member size when the key was queued. The table's estimate soon decays to that of other keys.
    pub member_bytes: usize,
}

/// Large keys that wait for a node's workers.
pub struct LargeKeyQueue {
    invalidated_keys: RefCell<VecDeque<LargeKey>>,
    pass_keys: RefCell<VecDeque<LargeKey>>,
    active_worker_count: Cell<usize>,
    /// Each permit activates one idle worker.
    activations: Semaphore,
}

impl LargeKeyQueue {
    pub fn new() -> Self {
        Self {
            invalidated_keys: RefCell::default(),
            pass_keys: RefCell::default(),
            active_worker_count: Cell::new(0),
            activations: Semaphore::new(0),
        }
    }

    fn get_keys(&self, reason: ReadReason) -> &RefCell<VecDeque<LargeKey>> {
        match reason {
            ReadReason::Invalidation => &self.invalidated_keys,
            ReadReason::Scan | ReadReason::Sweep => &self.pass_keys,
        }
    }

    pub fn has_capacity(&self, reason: ReadReason) -> bool {
        self.get_keys(reason).borrow().len() < MAX_QUEUED_LARGE_KEYS
    }

    /// Queues `key`, and activates a worker if one is idle.
    pub fn push(&self, key: LargeKey) {
        self.get_keys(key.batch.reason).borrow_mut().push_back(key);
        if self.active_worker_count.get() < MAX_LARGE_KEY_WORKERS {
            self.active_worker_count.update(|count| count + 1);
            self.activations.add_permits(1);
        }
    }

    /// Waits until [`Self::push`] activates the calling worker.
    pub async fn wait_for_activation(&self) {
        self.activations.acquire().await.expect("the semaphore is never closed").forget();
    }

    /// Removes the keys one at a time, alternating between invalidated keys and the keys of the pass.
    pub fn drain(&self) -> impl Iterator<Item = LargeKey> {
        let mut queues = [&self.invalidated_keys, &self.pass_keys];
        std::iter::from_fn(move || {
            let key = queues.iter().find_map(|queue| queue.borrow_mut().pop_front());
            queues.reverse();
            key
        })
    }

    /// Marks the calling worker as idle. There must be no await between the end of [`Self::drain`] and this call,
    /// since a key that is pushed in between might activate no worker.
    pub fn deactivate_worker(&self) {
        self.active_worker_count.update(|count| count - 1);
    }
}

#[cfg(test)]
mod tests {
    use bytes::Bytes;
    use futures_util::FutureExt;

    use super::*;
    use crate::source::scan::batch::create_completion_guard;

    fn build_batch(reason: ReadReason, keys: &[&'static str]) -> KeyBatch {
        let (guard, _) = create_completion_guard();
        KeyBatch { keys: keys.iter().copied().map(Bytes::from).collect(), ..KeyBatch::new(0, reason, &guard) }
    }

    #[test]
    fn a_batch_is_split_at_the_key_limit() {
        let queue = KeyQueue::default();
        queue.push(build_batch(ReadReason::Scan, &["a", "b", "c"]));
        let mut budget = RequestBudget { remaining_key_count: 2, max_reply_bytes: 1000, reply_bytes: 0 };
        assert_eq!(queue.pop_keys(&mut budget, 10).keys, ["a", "b"]);
        assert!(budget.is_exhausted());
        assert!(queue.has_capacity(2) && !queue.has_capacity(1));
    }

    #[test]
    fn a_few_long_keys_fill_the_queue_and_a_request() {
        let queue = KeyQueue::default();
        let keys = vec![Bytes::from(vec![b'k'; MAX_QUEUED_KEY_BYTES / 2]); 2].into();
        queue.push(KeyBatch { keys, ..build_batch(ReadReason::Scan, &[]) });
        assert!(!queue.has_capacity(1000));
        let mut budget = RequestBudget { remaining_key_count: 10, max_reply_bytes: 1000, reply_bytes: 0 };
        assert_eq!(queue.pop_keys(&mut budget, 10).keys.len(), 1);
        assert!(queue.has_capacity(1000));
    }

    #[test]
    fn a_key_with_a_large_probed_size_is_removed_alone() {
        let queue = KeyQueue::default();
        let value_bytes = [1, 1, 1 << 20, 1].into();
        queue.push(KeyBatch { value_bytes, ..build_batch(ReadReason::Scan, &["a", "b", "large", "c"]) });
        let mut budget = RequestBudget { remaining_key_count: 10, max_reply_bytes: usize::MAX, reply_bytes: 0 };
        assert_eq!([(); 3].map(|()| queue.pop_keys(&mut budget, 10).keys.len()), [2, 1, 1]);
    }

    #[test]
    fn a_batch_with_probed_sizes_is_read_first_and_split_at_the_byte_limit() {
        let queue = KeyQueue::default();
        queue.push(build_batch(ReadReason::Scan, &["a"]));
        queue.push(KeyBatch { value_bytes: [5000, 1].into(), ..build_batch(ReadReason::Scan, &["large", "small"]) });
        let mut budget = RequestBudget { remaining_key_count: 10, max_reply_bytes: 1000, reply_bytes: 0 };
        assert_eq!(queue.pop_keys(&mut budget, 10).keys, ["large"]);
        assert_eq!(queue.peek_front().unwrap().value_bytes, [1]);
    }

    #[test]
    fn large_keys_alternate_between_invalidations_and_the_pass() {
        let queue = LargeKeyQueue::new();
        for (reason, key) in [
            (ReadReason::Scan, "scan"),
            (ReadReason::Sweep, "sweep"),
            (ReadReason::Invalidation, "first"),
            (ReadReason::Invalidation, "second"),
        ] {
            queue.push(LargeKey { batch: build_batch(reason, &[key]), member_bytes: 1 });
        }
        let keys: Vec<_> = queue.drain().flat_map(|key| key.batch.keys).collect();
        assert_eq!(keys, ["first", "scan", "second", "sweep"]);
    }

    #[test]
    fn each_large_key_activates_one_worker_up_to_the_limit() {
        let queue = LargeKeyQueue::new();
        let push_key = || queue.push(LargeKey { batch: build_batch(ReadReason::Scan, &["a"]), member_bytes: 1 });
        let count_activations = || std::iter::from_fn(|| queue.wait_for_activation().now_or_never()).count();
        for _ in 0..=MAX_LARGE_KEY_WORKERS {
            push_key();
        }
        assert_eq!(count_activations(), MAX_LARGE_KEY_WORKERS);
        queue.deactivate_worker();
        push_key();
        assert_eq!(count_activations(), 1);
    }
}
