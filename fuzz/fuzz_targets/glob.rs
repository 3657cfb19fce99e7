//! Checks that the methods of a key pattern agree with each other on any two patterns and a key.

#![no_main]

use keyferry::job::Glob;
use libfuzzer_sys::fuzz_target;

fuzz_target!(|input: (&str, &str, &[u8])| {
    let (left_pattern, right_pattern, key) = input;
    let left = Glob::new(left_pattern);
    let right = Glob::new(right_pattern);
    assert_eq!(left.overlaps(&right), right.overlaps(&left));
    if left.matches(key) {
        assert!(key.starts_with(left.prefix()));
        assert!(!right.matches(key) || left.overlaps(&right));
    }
    if left.is_literal() {
        assert_eq!(left.matches(key), key == left.prefix());
    }

    let escaped = Glob::new(&Glob::escape(left_pattern));
    assert!(escaped.is_literal() && escaped.matches(left_pattern.as_bytes()));
});
