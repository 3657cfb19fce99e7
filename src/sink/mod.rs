//! The sinks: Kafka, the console and Redis.

pub mod console;
pub mod kafka;
mod partition;
mod record;
pub mod redis;
mod send_window;

pub use record::{DeliveryProgress, RECORD_OVERHEAD_BYTES, Record, SinkWriter, Target};
pub use send_window::SendWindow;
