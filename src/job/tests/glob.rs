//! Matching itself is compared with a server's `KEYS` in the integration tests.

use std::sync::LazyLock;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use super::support::build_proptest_config;
use crate::job::Glob;

/// Every key of 1 to 8 bytes over the alphabet `a`, `b`. Two patterns of at most 4 tokens that overlap have a common
/// match among them.
static ALL_KEYS: LazyLock<Vec<Vec<u8>>> = LazyLock::new(|| {
    let mut keys = Vec::new();
    for length in 1..=8 {
        for bits in 0..1_u32 << length {
            keys.push((0..length).map(|index| if bits >> index & 1 == 0 { b'a' } else { b'b' }).collect());
        }
    }
    keys
});

fn generate_pattern() -> impl Strategy<Value = String> {
    vec(select(&["a", "b", "*", "?", "[a]", "[ab]"]), 1..=4).prop_map(|tokens| tokens.concat())
}

#[test]
fn prefix_ends_at_the_first_wildcard() {
    for (pattern, prefix) in
        [("user:*", "user:"), ("a\\*b?c", "a*b"), ("[ab]c", ""), ("plain", "plain"), ("a\\", "a\\")]
    {
        assert_eq!(Glob::new(pattern).prefix(), prefix.as_bytes());
    }
}

#[test]
fn many_stars_do_not_cause_exponential_backtracking() {
    let glob = Glob::new(&format!("{}b", "a*".repeat(100)));
    let key = "a".repeat(10_000);
    assert!(!glob.matches(key.as_bytes()));
    assert!(glob.matches((key + "b").as_bytes()));
}

proptest! {
    #![proptest_config(build_proptest_config(2000))]

    #[test]
    fn patterns_overlap_if_and_only_if_some_key_matches_both(left in generate_pattern(), right in generate_pattern()) {
        let left = Glob::new(&left);
        let right = Glob::new(&right);
        let has_common_match = ALL_KEYS.iter().any(|key| left.matches(key) && right.matches(key));
        prop_assert_eq!(left.overlaps(&right), has_common_match);
    }
}
