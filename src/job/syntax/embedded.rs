//! Lists and objects that are embedded in a string, such as the value of a variable or of `--set`.

use super::hocon;
use super::substitution::{Variables, resolve_references};
use super::tree::Node;

impl Node {
    /// Returns the list or object that this node's text represents in HOCON, or else a copy of the node.
    pub fn parse_embedded(&self) -> Self {
        if let Some(text) = self.as_text()
            && text.trim_start().starts_with(['[', '{'])
            && let Ok(raw) = hocon::parse_standalone_value(text)
            && let Ok(resolved) = resolve_references(&raw, &Variables::default())
        {
            return resolved.root.with_span(self.span);
        }
        self.clone()
    }
}
