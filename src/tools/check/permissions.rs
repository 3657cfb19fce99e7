//! Probes which commands and keys a Redis node denies to the source's user.

use std::collections::BTreeMap;

use indexmap::IndexSet;

use super::findings::{Findings, Level, Subject};
use super::requirements::format_key_rule;
use crate::error::Result;
use crate::job::{Glob, Pipeline, Table};
use crate::redis::{Connection, Primary, Reply};
use crate::source::{CommandPermission, SERVER_COMMANDS, find_field_ttl_command, list_table_commands};
use crate::text::quote;

/// The text that replaces `*` in a probe's key.
const PROBE_KEY_TEXT: &str = "keyferry-check";

/// The commands and keys that one node denies.
#[derive(Default)]
pub struct Denials<'a> {
    /// The tables whose example key is denied.
    tables: Vec<&'a Table>,
    /// The ACL names of the denied commands, by [`CommandPermission::effect_if_denied`].
    commands_by_effect: BTreeMap<Option<&'static str>, IndexSet<&'static str>>,
}

impl Denials<'_> {
    pub fn prevents_reading(&self) -> bool {
        !self.tables.is_empty() || self.commands_by_effect.contains_key(&None)
    }

    pub fn add_findings(&self, findings: &mut Findings) {
        if self.tables.is_empty() && self.commands_by_effect.is_empty() {
            findings.add(Level::Ok, Subject::Permissions, "Redis allows the commands and keys that the job needs");
        }
        for table in &self.tables {
            let name = quote(table.name());
            let message =
                format!("this user may not read all keys of the table {name}: allow {}", format_key_rule(table));
            findings.add(Level::Problem, Subject::Permissions, message);
        }
        for (effect, acl_names) in &self.commands_by_effect {
            let rules = acl_names.iter().map(|name| format!("+{name}")).collect::<Vec<_>>().join(" ");
            let (level, message) = match effect {
                None => (Level::Problem, format!("Redis rejects commands that the job needs: allow {rules}")),
                Some(effect) => (Level::Warning, format!("{effect}, unless you allow {rules}")),
            };
            findings.add(level, Subject::Permissions, message);
        }
    }

    fn add_commands(&mut self, commands: &[CommandPermission], results: &[ProbeResult]) {
        for (command, result) in commands.iter().zip(results) {
            if *result == ProbeResult::CommandDenied {
                self.commands_by_effect.entry(command.effect_if_denied).or_default().insert(command.acl_name);
            }
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum ProbeResult {
    Allowed,
    CommandDenied,
    KeyDenied,
}

pub async fn probe_permissions<'a>(pipeline: &'a Pipeline, primary: &mut Primary) -> Result<Denials<'a>> {
    let mut denials = Denials::default();
    let results = send_probes(&mut primary.connection, &SERVER_COMMANDS, PROBE_KEY_TEXT).await?;
    denials.add_commands(&SERVER_COMMANDS, &results);
    for table in &pipeline.tables {
        let example_key = build_example_key(&table.pattern);
        let mut commands = list_table_commands(table, pipeline.policy, primary.fingerprint.has_pexpiretime);
        if primary.fingerprint.samples_field_ttls {
            commands.extend(find_field_ttl_command(table, pipeline.policy));
        }
        let key = example_key.as_deref().unwrap_or(PROBE_KEY_TEXT);
        let results = send_probes(&mut primary.connection, &commands, key).await?;
        denials.add_commands(&commands, &results);
        if example_key.is_some() && results.contains(&ProbeResult::KeyDenied) {
            denials.tables.push(table);
        }
    }
    Ok(denials)
}

/// Sends the probe of each command with `key`, and returns one result per command.
async fn send_probes(
    connection: &mut Connection,
    commands: &[CommandPermission],
    key: &str,
) -> Result<Vec<ProbeResult>> {
    for command in commands {
        let args: Vec<_> = command.probe.split(' ').map(|word| if word == "KEY" { key } else { word }).collect();
        connection.send_args(&[], args.into_iter().map(str::as_bytes));
    }
    let replies = connection.read_replies(commands.len()).await?;
    let mut results = Vec::new();
    let mut item_index = 0;
    for _ in commands {
        results.push(classify_reply(replies.get(item_index)));
        item_index = replies.skip_item(item_index);
    }
    Ok(results)
}

/// Redis checks permissions before a key's slot and type, so any other error shows that the command is allowed.
fn classify_reply(reply: Reply<'_>) -> ProbeResult {
    let Reply::Error(message) = reply else { return ProbeResult::Allowed };
    let message = String::from_utf8_lossy(message).to_lowercase();
    if message.contains("no permissions to access") {
        ProbeResult::KeyDenied
    } else if message.contains("noperm") || message.contains("unknown command") {
        ProbeResult::CommandDenied
    } else {
        ProbeResult::Allowed
    }
}

/// Returns a key that `pattern` matches. If the pattern has a `*`, the key is unlikely to exist.
fn build_example_key(pattern: &Glob) -> Option<String> {
    let mut key = String::new();
    let mut characters = pattern.as_str().chars();
    while let Some(character) = characters.next() {
        match character {
            '*' => key.push_str(PROBE_KEY_TEXT),
            '\\' => key.extend(characters.next()),
            '[' => {
                let class_body: String = characters.by_ref().take_while(|&next| next != ']').collect();
                let class = Glob::new(&format!("[{class_body}]"));
                key.push((b'!'..=b'~').find(|&byte| class.matches(&[byte]))?.into());
            }
            literal => key.push(literal),
        }
    }
    pattern.matches(key.as_bytes()).then_some(key)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_of_every_kind_have_an_example_key() {
        for pattern in ["user:*", "a", "*", "u:?:[0-9]*:v", r"a\*b*", "x[^a-z]", "用户:*"] {
            assert!(build_example_key(&Glob::new(pattern)).is_some(), "{pattern}");
        }
    }
}
