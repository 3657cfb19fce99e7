//! Derives the server-side filters for SCAN and the change feed from the tables' key patterns. No I/O.

use crate::job::Table;

/// Returns one `MATCH` pattern that matches every key of every table. The router assigns the keys to tables.
pub fn build_scan_pattern(tables: &[Table]) -> Vec<u8> {
    let first_pattern = &tables[0].pattern;
    if tables.iter().all(|table| table.pattern.get_server_pattern() == first_pattern.get_server_pattern()) {
        return first_pattern.get_server_pattern().into();
    }
    let mut common_prefix = first_pattern.prefix();
    for table in tables {
        let byte_pairs = common_prefix.iter().zip(table.pattern.prefix());
        common_prefix = &common_prefix[..byte_pairs.take_while(|(left, right)| left == right).count()];
    }
    build_prefix_pattern(common_prefix)
}

/// Returns the glob pattern that matches every key with the literal `prefix`.
pub fn build_prefix_pattern(prefix: &[u8]) -> Vec<u8> {
    let mut pattern = Vec::new();
    for &byte in prefix {
        if b"*?[]\\".contains(&byte) {
            pattern.push(b'\\');
        }
        pattern.push(byte);
    }
    pattern.push(b'*');
    pattern
}

/// Returns the tables' literal prefixes, except those that start with another one.
pub fn list_disjoint_prefixes(tables: &[Table]) -> Vec<&[u8]> {
    let mut prefixes: Vec<_> = tables.iter().map(|table| table.pattern.prefix()).collect();
    prefixes.sort();
    prefixes.dedup_by(|later, earlier| later.starts_with(earlier));
    prefixes
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::source::test_configs::build_config_for_patterns;

    #[test]
    fn the_scan_pattern_is_the_only_pattern_or_the_escaped_common_prefix() {
        for (patterns, expected) in [
            (&["user:*:name"][..], "user:*:name"),
            (&["user:*:name", "user:*:name"], "user:*:name"),
            (&["app:user:*", "app:usage:*", "app:users"], "app:us*"),
            (&["user:*", "order:*"], "*"),
            (&[r"a\[1\]:x*", r"a\[1\]:y*"], r"a\[1\]:*"),
        ] {
            let config = build_config_for_patterns(patterns);
            assert_eq!(build_scan_pattern(&config.pipeline.tables), expected.as_bytes(), "{patterns:?}");
        }
    }

    #[test]
    fn a_prefix_that_starts_with_another_is_omitted() {
        let config = build_config_for_patterns(&["user:vip:*", "order:*", "user:*", "user:?"]);
        assert_eq!(list_disjoint_prefixes(&config.pipeline.tables), [&b"order:"[..], b"user:"]);
        let config = build_config_for_patterns(&["user:*", "*:name"]);
        assert_eq!(list_disjoint_prefixes(&config.pipeline.tables), [b""]);
    }
}
