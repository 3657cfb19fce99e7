//! SeaTunnel's dialect of HOCON, which is a superset of JSON.
//!
//! Unlike in standard HOCON, a dot is part of a key, `->` separates the keys of a path, and `${name}` is also
//! substituted inside quotes. Error messages never repeat the source text, because it may be a password.

mod parser;
mod quote;
mod scanner;

pub use parser::{DuplicateKeys, Include, parse_document, parse_standalone_value};
pub use quote::quote_hocon;
