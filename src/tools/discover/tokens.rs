//! Splits a Redis key into separators, words and IDs. No I/O.

const SEPARATORS: &[u8] = b":/|#{}";
/// These can separate a word from an ID, but also occur within both.
pub const JOINERS: &[u8] = b"_-.";
/// The remainder of a key with more tokens is one ID. Together with [`MAX_WORD_BYTES`], this keeps a pattern within the
/// length that a job accepts.
const MAX_TOKENS: usize = 14;
const MAX_WORD_BYTES: usize = 60;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Token<'a> {
    Separator(&'a [u8]),
    Word(&'a [u8]),
    /// A part that always becomes a wildcard.
    Id(&'a [u8]),
}

impl<'a> Token<'a> {
    pub fn as_bytes(self) -> &'a [u8] {
        let (Self::Separator(text) | Self::Word(text) | Self::Id(text)) = self;
        text
    }

    pub fn is_word(self) -> bool {
        matches!(self, Self::Word(_))
    }

    pub fn is_id(self) -> bool {
        matches!(self, Self::Id(_))
    }
}

/// Returns whether `text` resembles a number, a date, a UUID, a hash, a random token or an email address.
pub fn is_id(text: &[u8]) -> bool {
    let digit_count = text.iter().filter(|byte| byte.is_ascii_digit()).count();
    let consists_of = |is_allowed: fn(&u8) -> bool| text.iter().all(|byte| is_allowed(byte) || JOINERS.contains(byte));
    let is_number = digit_count > 0 && consists_of(u8::is_ascii_digit);
    let is_hash = digit_count > 0 && text.len() >= 8 && consists_of(u8::is_ascii_hexdigit);
    let is_random = digit_count >= 3 && text.len() >= 20 && text.iter().all(u8::is_ascii_alphanumeric);
    // Examples are `2024-03-05T07`, `2024-W10` and `2024Q1`.
    let starts_with_year = text.len() > 4 && text[..4].iter().all(u8::is_ascii_digit);
    let is_email = text.iter().skip(1).any(|&byte| byte == b'@');
    is_number || is_hash || is_random || starts_with_year || is_email
}

/// Returns whether `text` is an ID, or cannot be a literal in a pattern.
fn needs_wildcard(text: &[u8]) -> bool {
    let is_printable = str::from_utf8(text).is_ok_and(|text| !text.contains(char::is_control));
    is_id(text) || text.len() > MAX_WORD_BYTES || !is_printable
}

pub fn tokenize_key(key: &[u8]) -> Vec<Token<'_>> {
    let has_separator = key.iter().any(|byte| SEPARATORS.contains(byte));
    let mut tokens = Vec::new();
    let mut remaining = key;
    while !remaining.is_empty() && tokens.len() < MAX_TOKENS {
        let token = if has_separator {
            read_segment_token(remaining)
        } else if !tokens.is_empty() && JOINERS.contains(&remaining[0]) {
            Token::Separator(&remaining[..1])
        } else {
            read_joined_token(remaining)
        };
        tokens.push(token);
        remaining = &remaining[token.as_bytes().len()..];
    }
    if !remaining.is_empty() || key.is_empty() {
        tokens.push(Token::Id(remaining));
    }
    tokens
}

/// Returns the first token of `text`, which is the remainder of a key that has separators.
fn read_segment_token(text: &[u8]) -> Token<'_> {
    let segment = take_until(text, SEPARATORS);
    let word_length = take_until(segment, JOINERS).len() + 1;
    if segment.is_empty() {
        Token::Separator(&text[..1])
    } else if needs_wildcard(segment) {
        Token::Id(segment)
    } else if segment.get(word_length..).is_some_and(is_id) {
        // The word includes its joiner, as in `cache:page_17`.
        Token::Word(&segment[..word_length])
    } else {
        Token::Word(segment)
    }
}

/// Returns the first token of `text`, the remainder of a key without separators, such as `user_17` or `item17`.
fn read_joined_token(text: &[u8]) -> Token<'_> {
    let head = take_until(text, JOINERS);
    let letter_count = text.iter().take_while(|byte| byte.is_ascii_alphabetic()).count();
    if needs_wildcard(text) {
        Token::Id(text)
    } else if needs_wildcard(head) {
        Token::Id(head)
    } else if head.len() < text.len() {
        Token::Word(&text[..=head.len()])
    } else if text[letter_count..].iter().all(u8::is_ascii_digit) {
        Token::Word(&text[..letter_count])
    } else {
        Token::Word(text)
    }
}

/// Returns the longest prefix of `text` that contains none of `delimiters`.
fn take_until<'a>(text: &'a [u8], delimiters: &[u8]) -> &'a [u8] {
    &text[..text.iter().position(|byte| delimiters.contains(byte)).unwrap_or(text.len())]
}
