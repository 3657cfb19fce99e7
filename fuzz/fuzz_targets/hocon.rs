//! Loads any text as a HOCON job. Loading must end without a panic, and diagnostics must be safe for a terminal.

#![no_main]

use keyferry::job::{Overrides, Syntax, parse_isolated_job, quote_hocon};
use libfuzzer_sys::fuzz_target;

fuzz_target!(|text: &str| {
    if let Err(error) = parse_isolated_job(text, Syntax::Hocon, &Overrides::default()) {
        assert!(!error.diagnostics.is_empty());
        let message = error.to_string();
        assert!(!message.contains(|character: char| character.is_control() && character != '\n'), "{message:?}");
    }

    // A quoted string is read back unchanged.
    let job_text = format!("Redis {{ host = h, data_type = string, keys = {} }}", quote_hocon(text));
    if let Ok(job) = parse_isolated_job(&job_text, Syntax::Hocon, &Overrides::default()) {
        assert_eq!(job.pipelines[0].tables[0].pattern.as_str(), text);
    }
});
