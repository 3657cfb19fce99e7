//! Parses the redirect errors of Redis Cluster. No I/O.

use super::batch::ReadOptions;
use crate::slots::SLOT_COUNT;

/// A target is `None` if its slot or its address is invalid.
#[derive(Debug, PartialEq)]
pub enum Redirect<'a> {
    /// The slot is migrating, and the keys have to be read with one command each.
    RetryPerKey,
    Moved(Option<RedirectTarget<'a>>),
    Ask(Option<RedirectTarget<'a>>),
}

#[derive(Debug, PartialEq)]
pub struct RedirectTarget<'a> {
    pub slot: u16,
    /// It is empty if the node that replied does not know the target's host, or the cluster hides it.
    pub host: &'a str,
    pub port: u16,
}

/// Parses the `error` reply to a command that was sent with `options`. Returns `None` if it cannot be followed.
pub fn parse_redirect(error: &str, options: ReadOptions) -> Option<Redirect<'_>> {
    let words: Vec<_> = error.split(' ').collect();
    match words[..] {
        // Before Redis 7, ASK in reply to a multi-key command means only that one of the keys is missing.
        ["TRYAGAIN" | "ASK", ..] if !options.one_key_per_command => Some(Redirect::RetryPerKey),
        ["MOVED", slot, address] => Some(Redirect::Moved(parse_target(slot, address))),
        ["ASK", slot, address] => Some(Redirect::Ask(parse_target(slot, address))),
        _ => None,
    }
}

fn parse_target<'a>(slot: &str, address: &'a str) -> Option<RedirectTarget<'a>> {
    let slot = slot.parse::<u16>().ok().filter(|&slot| usize::from(slot) < SLOT_COUNT)?;
    let (host, port) = address.rsplit_once(':')?;
    // The host is `?` if the cluster prefers host names and the target has none.
    Some(RedirectTarget { slot, host: host.trim_matches(['[', ']', '?']), port: port.parse().ok()? })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_for_single_key(error: &str) -> Option<Redirect<'_>> {
        parse_redirect(error, ReadOptions { one_key_per_command: true, ..ReadOptions::default() })
    }

    #[test]
    fn moved_is_parsed_with_every_address_form() {
        for (address, host) in [("10.0.0.1", "10.0.0.1"), ("[::1]", "::1"), ("::1", "::1"), ("", ""), ("?", "")] {
            let error = format!("MOVED 42 {address}:7000");
            let expected = Redirect::Moved(Some(RedirectTarget { slot: 42, host, port: 7000 }));
            assert_eq!(parse_redirect(&error, ReadOptions::default()), Some(expected));
        }
    }

    #[test]
    fn ask_is_followed_only_for_a_single_key_command() {
        let error = "ASK 42 redis:7000";
        assert_eq!(parse_redirect(error, ReadOptions::default()), Some(Redirect::RetryPerKey));
        let target = RedirectTarget { slot: 42, host: "redis", port: 7000 };
        assert_eq!(parse_for_single_key(error), Some(Redirect::Ask(Some(target))));
    }

    #[test]
    fn tryagain_is_followed_only_for_a_multi_key_command() {
        let error = "TRYAGAIN Multiple keys request during rehashing of slot";
        assert_eq!(parse_redirect(error, ReadOptions::default()), Some(Redirect::RetryPerKey));
        assert_eq!(parse_for_single_key(error), None);
    }

    #[test]
    fn an_invalid_slot_or_address_yields_no_target() {
        for error in ["MOVED 16384 redis:7000", "MOVED x redis:7000", "MOVED 1 redis", "MOVED 1 redis:x"] {
            assert_eq!(parse_for_single_key(error), Some(Redirect::Moved(None)), "{error}");
        }
        assert_eq!(parse_for_single_key("NOPERM no permission"), None);
    }
}
