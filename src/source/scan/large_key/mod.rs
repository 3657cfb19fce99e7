//! Reads large collections in pages, on separate connections, so that they delay no other key.

mod list;
mod members;
mod paged_read;
mod spool;
mod stream;
mod worker;

pub use worker::run_worker;
