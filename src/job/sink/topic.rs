//! Kafka's rules for topic names.

const MAX_TOPIC_NAME_BYTES: usize = 249;

pub fn is_topic_char(character: char) -> bool {
    character.is_ascii_alphanumeric() || matches!(character, '.' | '_' | '-')
}

/// Fails if Kafka would reject `name`. The error is a predicate that starts with "must be".
pub fn validate_topic_name(name: &str) -> Result<(), String> {
    if !name.chars().all(is_topic_char) || matches!(name, "" | "." | "..") || name.len() > MAX_TOPIC_NAME_BYTES {
        return Err(format!("must be 1 to {MAX_TOPIC_NAME_BYTES} ASCII letters, digits, `.`, `_` and `-`"));
    }
    Ok(())
}
