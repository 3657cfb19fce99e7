//! Converts a Python pickle of protocol 0 to 5 to JSON.
//!
//! `machine` interprets the opcodes that build data. An opcode that would call a function only records the call, and
//! `objects` converts each recorded call to a value.

mod literals;
mod machine;
mod objects;

pub use machine::write_json;
