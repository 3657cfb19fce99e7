//! The Redis sink.

mod commands;
mod target;
mod writer;

pub use writer::RedisWriter;
