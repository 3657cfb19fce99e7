//! Parses HOCON, JSON, YAML and TOML into one tree.
//!
//! `reader` selects the parser for each file. Every parser returns a `raw` tree, and `substitution` resolves its
//! variables to produce the `tree` that the options are read from.

mod embedded;
mod file;
mod hocon;
mod limits;
mod raw;
mod reader;
mod substitution;
mod toml;
mod tree;
mod yaml;

pub use file::FileAccess;
pub use hocon::quote_hocon;
pub use reader::{Reader, Syntax};
pub use substitution::{ResolvedTree, Variables, resolve_references};
pub use tree::{Field, Node, Value, merge_duplicate_keys, strip_path_prefix};
