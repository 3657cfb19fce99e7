//! Converts Java's object serialization to JSON.
//!
//! `stream` parses the grammar of the stream. `classes` and `time` convert the JDK's classes to values.

mod classes;
mod instance;
mod stream;
mod time;

pub use stream::write_json;
