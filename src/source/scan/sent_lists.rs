//! Lets a full batch send each list from exactly one read. No tombstone retracts its rows, so the elements of a second
//! read, after a rescan or a reconnection, would add up to a list that never existed.

use std::cell::RefCell;
use std::collections::HashSet;

use futures_util::FutureExt;
use futures_util::future::{LocalBoxFuture, Shared};
use xxhash_rust::xxh3::xxh3_128_with_seed;

use crate::error::Result;
use crate::source::row_batch::KeyRead;

type ListSend = Shared<LocalBoxFuture<'static, Result<()>>>;

#[derive(Default)]
pub struct SentLists {
    /// The hashes of the lists whose last element has been sent.
    hashes: RefCell<HashSet<u128>>,
    /// The sends of spooled lists. These references keep them from being cancelled with their session.
    sends: RefCell<Vec<ListSend>>,
}

pub fn hash_list(read: &KeyRead) -> u128 {
    xxh3_128_with_seed(&read.key, read.table_index as u64)
}

impl SentLists {
    pub fn contains(&self, read: &KeyRead) -> bool {
        self.hashes.borrow().contains(&hash_list(read))
    }

    pub fn insert_hashes(&self, hashes: Vec<u128>) {
        self.hashes.borrow_mut().extend(hashes);
    }

    pub fn size_bytes(&self) -> usize {
        self.hashes.borrow().capacity() * (size_of::<u128>() + 1)
    }

    /// Returns `send`. If the result is dropped before it completes, [`Self::finish_sends`] continues it.
    pub fn track_send(&self, send: impl Future<Output = Result<()>> + 'static) -> ListSend {
        let send = send.boxed_local().shared();
        let mut sends = self.sends.borrow_mut();
        sends.retain(|other| other.peek().is_none());
        sends.push(send.clone());
        send
    }

    pub async fn finish_sends(&self) -> Result<()> {
        for send in self.sends.take() {
            send.await?;
        }
        Ok(())
    }

    /// Returns a guard that cancels the sends when it is dropped. They refer to the state that owns them.
    pub fn create_cancel_guard(&self) -> CancelGuard<'_> {
        CancelGuard(self)
    }
}

pub struct CancelGuard<'a>(&'a SentLists);

impl Drop for CancelGuard<'_> {
    fn drop(&mut self) {
        self.0.sends.take();
    }
}
