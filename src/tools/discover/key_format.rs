//! Partitions tokenized keys into formats, which consist of literal and variable parts. No I/O.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::tokens::{JOINERS, Token};
use crate::job::Glob;

/// If keys have more distinct words than this at one position, the infrequent words are data and not table names.
const MAX_TABLE_WORDS: usize = 64;
/// The lengths of common hexadecimal IDs, such as UUIDs and SHA-1 digests.
const HEX_ID_LENGTHS: [usize; 6] = [16, 24, 32, 36, 40, 64];

pub struct KeyFormat<'a> {
    /// The literal text at each token position, or `None` if the token varies.
    pub parts: Vec<Option<&'a [u8]>>,
    pub key_indexes: Vec<usize>,
    /// Whether other formats were merged into this one.
    pub is_mixed: bool,
}

/// Returns formats that together contain each key once. Unless the keys are all keys of their type (`is_complete`), a
/// word that occurs once is assumed to have alternatives outside the sample.
pub fn find_key_formats<'a>(keys: &[Vec<Token<'a>>], is_complete: bool) -> Vec<KeyFormat<'a>> {
    let mut partitioner = Partitioner { keys, is_complete, formats: Vec::new() };
    partitioner.partition_keys(Vec::new(), &(0..keys.len()).collect::<Vec<_>>());
    partitioner.formats
}

struct Partitioner<'a, 'keys> {
    keys: &'keys [Vec<Token<'a>>],
    is_complete: bool,
    formats: Vec<KeyFormat<'a>>,
}

/// Statistics of the words that some keys have at one token position.
struct WordStats {
    position: usize,
    distinct_word_count: usize,
    /// The number of words that occur in exactly one key.
    unique_word_count: usize,
    /// The number of keys that have a word at the position.
    key_count: usize,
    /// Whether most words are followed by the same last word. `user:ann:name`, `user:bob:name` and `user:cy:name` show
    /// that `ann`, `bob` and `cy` are data.
    has_common_suffix: bool,
}

impl<'a> Partitioner<'a, '_> {
    /// Recursively partitions the keys that share the prefix `parts` by their next token.
    fn partition_keys(&mut self, parts: Vec<Option<&'a [u8]>>, key_indexes: &[usize]) {
        let position = parts.len();
        let mut ended_keys = Vec::new();
        let mut variable_keys = Vec::new();
        let mut keys_by_token = BTreeMap::<_, Vec<_>>::new();
        for &key_index in key_indexes {
            match self.keys[key_index].get(position) {
                None => ended_keys.push(key_index),
                Some(Token::Id(_)) => variable_keys.push(key_index),
                Some(&token) => keys_by_token.entry(token).or_default().push(key_index),
            }
        }
        let stats = self.compute_word_stats(position, &keys_by_token);
        for (token, token_keys) in keys_by_token {
            if token.is_word() && self.is_data_word(&stats, &token_keys) {
                variable_keys.extend(token_keys);
            } else {
                self.partition_keys([&parts[..], &[Some(token.as_bytes())]].concat(), &token_keys);
            }
        }
        if !variable_keys.is_empty() {
            self.partition_keys([&parts[..], &[None]].concat(), &variable_keys);
        }
        if !ended_keys.is_empty() {
            self.formats.push(KeyFormat { parts, key_indexes: ended_keys, is_mixed: false });
        }
    }

    fn compute_word_stats(&self, position: usize, keys_by_token: &BTreeMap<Token<'_>, Vec<usize>>) -> WordStats {
        let keys_by_word: Vec<_> =
            keys_by_token.iter().filter(|(token, _)| token.is_word()).map(|(_, keys)| &keys[..]).collect();
        let distinct_word_count = keys_by_word.len();
        WordStats {
            position,
            distinct_word_count,
            unique_word_count: keys_by_word.iter().filter(|keys| keys.len() == 1).count(),
            key_count: keys_by_word.iter().map(|keys| keys.len()).sum(),
            has_common_suffix: position > 0
                && distinct_word_count <= MAX_TABLE_WORDS
                && self.has_common_suffix(position, &keys_by_word),
        }
    }

    /// Returns whether at least three, and more than half, of the words at `position` precede the same last word.
    fn has_common_suffix(&self, position: usize, keys_by_word: &[&[usize]]) -> bool {
        let mut word_counts_by_suffix = HashMap::<_, usize>::new();
        for word_keys in keys_by_word {
            let last_tokens = word_keys.iter().filter_map(|&key_index| self.keys[key_index][position + 1..].last());
            let suffixes: HashSet<_> = last_tokens.filter(|token| token.is_word()).collect();
            for suffix in suffixes {
                *word_counts_by_suffix.entry(suffix).or_default() += 1;
            }
        }
        word_counts_by_suffix.values().any(|&word_count| word_count >= 3 && word_count * 2 > keys_by_word.len())
    }

    /// Returns whether the word that `word_keys` have is data, such as a user name, and not a part of a table's name.
    fn is_data_word(&self, stats: &WordStats, word_keys: &[usize]) -> bool {
        if let &[key_index] = word_keys
            && stats.position > 0
            && (stats.unique_word_count >= 2 || !self.is_complete)
            && !self.keys[key_index][stats.position..].iter().any(|token| token.is_id())
        {
            return true;
        }
        if stats.distinct_word_count > MAX_TABLE_WORDS {
            // A table's name occurs in at least ten times as many keys as the average word, or starts several keys.
            let is_infrequent = word_keys.len() < 10 * stats.key_count / stats.distinct_word_count;
            return is_infrequent && (stats.position > 0 || word_keys.len() == 1);
        }
        stats.has_common_suffix
    }
}

impl KeyFormat<'_> {
    /// `get_wildcard` returns the glob for the variable part at a position.
    fn build_pattern(&self, get_wildcard: impl Fn(usize) -> String) -> Glob {
        let mut pattern = String::new();
        for (position, part) in self.parts.iter().enumerate() {
            if let Some(literal) = part {
                pattern += &Glob::escape(&String::from_utf8_lossy(literal));
                continue;
            }
            let wildcard = get_wildcard(position);
            let follows_wildcard = position > 0 && self.parts[position - 1].is_none();
            if !(follows_wildcard && wildcard == "*") {
                pattern += &wildcard;
            }
        }
        Glob::new(&pattern)
    }

    /// Returns a `key_template` and the names of its columns, which derive from the words before them, as `user_id` does
    /// in `user:{user_id}`. Returns `None` if a template cannot express the format.
    pub fn build_key_template(&self) -> Option<(String, Vec<String>)> {
        let (mut template, mut names) = (String::new(), Vec::new());
        let mut word = "key";
        for part in &self.parts {
            match part.map(str::from_utf8) {
                Some(Ok(literal)) if !literal.contains(['{', '}', '$']) => {
                    template += literal;
                    word = if literal.bytes().all(|byte| byte.is_ascii_alphabetic()) { literal } else { word };
                }
                None if !template.ends_with('}') => {
                    let name = format!("{word}_id");
                    names.push(if names.contains(&name) { format!("{name}_{}", names.len() + 1) } else { name });
                    template += &format!("{{{}}}", names[names.len() - 1]);
                }
                _ => return None,
            }
        }
        (!self.is_mixed && !names.is_empty() && self.parts.len() > 1).then_some((template, names))
    }

    pub fn build_widest_pattern(&self) -> Glob {
        self.build_pattern(|_| "*".to_owned())
    }

    /// Returns patterns that match fewer keys than the widest one, but still every ID of the kind that this format's
    /// keys have. For example, `user:*[0-9]` does not match `user:1:visits`.
    pub fn build_narrow_patterns(&self, keys: &[Vec<Token<'_>>]) -> [Glob; 3] {
        let build_numeric_pattern = |wildcard: &str| {
            self.build_pattern(|position| {
                let has_numbers = self.has_only_ids(keys, position, is_numeric_id);
                if has_numbers { wildcard } else { "*" }.to_owned()
            })
        };
        let hex_pattern = self.build_pattern(|position| {
            let has_length = |&length: &usize| self.has_only_ids(keys, position, |id| is_hex_id(id, length));
            HEX_ID_LENGTHS.into_iter().find(has_length).map_or("*".to_owned(), |length| "?".repeat(length))
        });
        [build_numeric_pattern("*[0-9]"), build_numeric_pattern("[0-9]*"), hex_pattern]
    }

    /// Returns whether the token at `position` of every key is an ID that `is_expected` accepts.
    fn has_only_ids(&self, keys: &[Vec<Token<'_>>], position: usize, is_expected: impl Fn(&[u8]) -> bool) -> bool {
        let has_id = |&index: &usize| matches!(keys[index].get(position), Some(Token::Id(id)) if is_expected(id));
        !self.is_mixed && self.key_indexes.iter().all(has_id)
    }

    /// Replaces all parts after the literal prefix that this format shares with `other` by one variable part.
    pub fn widen_to_common_prefix(&mut self, other: &Self) {
        let pairs = self.parts.iter().zip(&other.parts);
        let prefix_length = pairs.take_while(|(left, right)| left.is_some() && left == right).count();
        self.parts.truncate(prefix_length);
        self.parts.push(None);
    }
}

fn is_numeric_id(id: &[u8]) -> bool {
    id.split(|byte| JOINERS.contains(byte)).all(|digits| !digits.is_empty() && digits.iter().all(u8::is_ascii_digit))
}

fn is_hex_id(id: &[u8], length: usize) -> bool {
    id.len() == length && id.iter().all(|byte| byte.is_ascii_hexdigit() || *byte == b'-')
}
