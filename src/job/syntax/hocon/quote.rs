//! Writes HOCON string literals.

/// Returns a HOCON string literal that parses back to `text`. A `${` in `text` is escaped, so it is not substituted.
pub fn quote_hocon(text: &str) -> String {
    let json_literal = serde_json::Value::from(text).to_string().replace("${", "\\u0024{");
    let mut literal = String::new();
    for character in json_literal.chars() {
        if crate::text::is_unsafe(character) {
            literal += &format!("\\u{:04x}", u32::from(character));
        } else {
            literal.push(character);
        }
    }
    literal
}
