//! Redis key patterns, with the matching rules of `KEYS` and `SCAN`.

use crate::format::{Serialization, decode_key};

/// A compiled Redis key pattern.
#[derive(Clone, Debug)]
pub struct Glob {
    text: String,
    /// The literal bytes before the first wildcard.
    prefix: Vec<u8>,
    /// The tokens after `prefix`. No two stars are adjacent.
    suffix: Vec<Token>,
    /// Whether every key that starts with `prefix` matches, as for `user:*`.
    is_prefix_pattern: bool,
    /// A key that matches one of these does not match. Only [`Self::matches`] considers them, so the other methods
    /// describe a superset of the matching keys.
    exclusions: Vec<Glob>,
    /// The format that a stored key is decoded from before it is matched. `None` is text.
    key_format: Option<Serialization>,
}

#[derive(Clone, Debug, PartialEq)]
enum Token {
    Byte(u8),
    /// `?` or `[…]`, as a table of the bytes that match.
    Class(Box<[bool; 256]>),
    Star,
}

impl Token {
    fn matches_byte(&self, byte: u8) -> bool {
        match self {
            Self::Byte(expected) => *expected == byte,
            Self::Class(members) => members[usize::from(byte)],
            Self::Star => true,
        }
    }

    /// Returns whether some byte matches both tokens.
    fn intersects(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Byte(byte), token) | (token, Self::Byte(byte)) => token.matches_byte(*byte),
            _ => (0..=u8::MAX).any(|byte| self.matches_byte(byte) && other.matches_byte(byte)),
        }
    }
}

/// A position in both the pattern's suffix and the key.
#[derive(Clone, Copy)]
struct MatchPosition {
    token_index: usize,
    key_offset: usize,
}

impl Glob {
    /// Compiles `pattern`. As in Redis, every string is a valid pattern.
    pub fn new(pattern: &str) -> Self {
        let mut remaining = pattern.as_bytes();
        let mut prefix = Vec::new();
        let mut suffix = Vec::new();
        loop {
            let (token, tail) = match remaining {
                [] => break,
                [b'*', tail @ ..] => (Token::Star, tail),
                [b'?', tail @ ..] => (Token::Class(Box::new([true; 256])), tail),
                [b'[', tail @ ..] => parse_class(tail),
                [b'\\', byte, tail @ ..] | [byte, tail @ ..] => (Token::Byte(*byte), tail),
            };
            remaining = tail;
            match token {
                Token::Byte(byte) if suffix.is_empty() => prefix.push(byte),
                Token::Star if suffix.last() == Some(&Token::Star) => {}
                token => suffix.push(token),
            }
        }
        let is_prefix_pattern = suffix == [Token::Star] && (!prefix.is_empty() || pattern == "*");
        Self { text: pattern.to_owned(), prefix, suffix, is_prefix_pattern, exclusions: Vec::new(), key_format: None }
    }

    pub fn with_exclusions(mut self, mut exclusions: Vec<Self>) -> Self {
        exclusions.sort_by(|left, right| left.text.cmp(&right.text));
        exclusions.dedup_by(|left, right| left.text == right.text);
        self.exclusions = exclusions;
        self
    }

    pub fn with_key_format(self, key_format: Option<Serialization>) -> Self {
        Self { key_format, ..self }
    }

    pub fn key_format(&self) -> Option<Serialization> {
        self.key_format
    }

    /// Returns a pattern that Redis matches with every stored key that this pattern matches.
    pub fn get_server_pattern(&self) -> &str {
        if self.key_format.is_some() { "*" } else { &self.text }
    }

    /// Returns the excluded patterns, sorted.
    pub fn list_exclusions(&self) -> Vec<String> {
        self.exclusions.iter().map(|exclusion| exclusion.text.clone()).collect()
    }

    /// Returns the pattern that matches only `text`.
    pub fn escape(text: &str) -> String {
        let mut pattern = String::new();
        for character in text.chars() {
            if matches!(character, '*' | '?' | '[' | ']' | '\\') {
                pattern.push('\\');
            }
            pattern.push(character);
        }
        pattern
    }

    pub fn as_str(&self) -> &str {
        &self.text
    }

    #[inline]
    pub fn matches(&self, stored_key: &[u8]) -> bool {
        match self.key_format {
            None => self.matches_text(stored_key),
            Some(key_format) => decode_key(stored_key, key_format).is_some_and(|key| self.matches_text(&key)),
        }
    }

    #[inline]
    fn matches_text(&self, key: &[u8]) -> bool {
        // Prefixes are short and most keys differ in the first byte, so this loop is faster than a call to memcmp.
        if key.len() < self.prefix.len() || self.prefix.iter().zip(key).any(|(expected, actual)| expected != actual) {
            return false;
        }
        (self.is_prefix_pattern || self.matches_suffix(key)) && (self.exclusions.is_empty() || !self.is_excluded(key))
    }

    fn is_excluded(&self, key: &[u8]) -> bool {
        self.exclusions.iter().any(|exclusion| exclusion.matches(key))
    }

    /// Matches the part of `key` after the prefix, which the caller has compared.
    fn matches_suffix(&self, key: &[u8]) -> bool {
        // In Redis, the empty key matches `*`, which `matches` has handled, but not `**`.
        if key.is_empty() {
            return self.text.is_empty();
        }
        let mut token_index = 0;
        let mut key_offset = self.prefix.len();
        // Only the most recent star needs backtracking, so the time is at most O(pattern length × key length).
        let mut backtrack = None;
        while key_offset < key.len() {
            match self.suffix.get(token_index) {
                Some(Token::Star) if token_index + 1 == self.suffix.len() => return true,
                Some(Token::Star) => {
                    token_index += 1;
                    backtrack = Some(MatchPosition { token_index, key_offset: key_offset + 1 });
                }
                Some(token) if token.matches_byte(key[key_offset]) => {
                    token_index += 1;
                    key_offset += 1;
                }
                _ => {
                    let Some(position) = &mut backtrack else { return false };
                    token_index = position.token_index;
                    key_offset = position.key_offset;
                    position.key_offset += 1;
                }
            }
        }
        matches!(self.suffix[token_index..], [] | [Token::Star])
    }

    /// Returns the bytes that every matching key starts with, as it is stored.
    pub fn prefix(&self) -> &[u8] {
        if self.key_format.is_some() { &[] } else { &self.prefix }
    }

    /// Returns whether the pattern has no wildcard and no key format, so that its prefix is the only matching key.
    pub fn is_literal(&self) -> bool {
        self.suffix.is_empty() && self.key_format.is_none()
    }

    /// Returns whether some key matches both patterns.
    pub fn overlaps(&self, other: &Self) -> bool {
        if !self.prefix.starts_with(&other.prefix) && !other.prefix.starts_with(&self.prefix) {
            return false;
        }
        let left_tokens = self.to_tokens();
        let right_tokens = other.to_tokens();
        // Dynamic programming, one row for each `left_index`. `reachable[right_index]` is true if some input advances
        // the left pattern to `left_index` and the right pattern to `right_index`.
        let mut reachable = vec![false; right_tokens.len() + 1];
        reachable[0] = true;
        for left_index in 0..=left_tokens.len() {
            let mut next_reachable = vec![false; reachable.len()];
            for right_index in 0..reachable.len() {
                if !reachable[right_index] {
                    continue;
                }
                let left = left_tokens.get(left_index);
                let right = right_tokens.get(right_index);
                let is_left_star = left == Some(&Token::Star);
                let is_right_star = right == Some(&Token::Star);
                let has_common_byte = left.zip(right).is_some_and(|(left, right)| left.intersects(right));
                next_reachable[right_index] |= is_left_star || (is_right_star && has_common_byte);
                if right.is_some() {
                    reachable[right_index + 1] |= is_right_star || (is_left_star && has_common_byte);
                    next_reachable[right_index + 1] |= has_common_byte;
                }
            }
            if left_index < left_tokens.len() {
                reachable = next_reachable;
            }
        }
        reachable[right_tokens.len()]
    }

    /// Returns the unescaped literal text of the pattern, with a `*` in place of each wildcard.
    pub(super) fn to_literal_text(&self) -> String {
        let to_byte = |token| match token {
            Token::Byte(byte) => byte,
            Token::Class(_) | Token::Star => b'*',
        };
        let bytes: Vec<u8> = self.to_tokens().into_iter().map(to_byte).collect();
        String::from_utf8_lossy(&bytes).into_owned()
    }

    fn to_tokens(&self) -> Vec<Token> {
        self.prefix.iter().copied().map(Token::Byte).chain(self.suffix.iter().cloned()).collect()
    }
}

/// Parses the character class after a `[`, and returns it with the rest of the pattern. As in Redis, the end of the
/// pattern also closes a class.
fn parse_class(pattern: &[u8]) -> (Token, &[u8]) {
    let is_negated = pattern.starts_with(b"^");
    let mut remaining = pattern.strip_prefix(b"^").unwrap_or(pattern);
    let mut members = Box::new([is_negated; 256]);
    loop {
        let (first, last, tail) = match remaining {
            [] => return (Token::Class(members), remaining),
            [b']', tail @ ..] => return (Token::Class(members), tail),
            [b'\\', byte, tail @ ..] => (byte, byte, tail),
            [first, b'-', last, tail @ ..] => (first, last, tail),
            [byte, tail @ ..] => (byte, byte, tail),
        };
        // Redis compares C chars, which are signed on x86.
        let first = first.cast_signed();
        let last = last.cast_signed();
        for byte in first.min(last)..=first.max(last) {
            members[usize::from(byte.cast_unsigned())] = !is_negated;
        }
        remaining = tail;
    }
}
