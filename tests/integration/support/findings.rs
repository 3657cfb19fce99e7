//! Runs `keyferry check`, and inspects its report.

use serde_json::Value;

use super::Job;

/// The findings of `check`, one per line, in the format `level subject: message`.
pub struct Findings {
    pub text: String,
}

impl Job {
    #[track_caller]
    pub fn check(&self, expected_exit_code: i32) -> Findings {
        let outcome = self.run_command("check", &["--json"]);
        assert_eq!(outcome.status.code(), Some(expected_exit_code), "{}{}", outcome.stdout, outcome.stderr);
        let format_finding = |finding: &Value| {
            let [level, subject, message] = ["level", "subject", "message"].map(|name| finding[name].as_str().unwrap());
            format!("{level} {subject}: {message}\n")
        };
        Findings { text: outcome.parse_json()["findings"].as_array().unwrap().iter().map(format_finding).collect() }
    }

    /// Returns what `check --offline` lists for the first pipeline.
    pub fn get_requirements(&self) -> Value {
        self.run_command("check", &["--offline", "--json"]).assert_exit_code(0).parse_json()["needs"][0].take()
    }
}

impl Findings {
    #[track_caller]
    pub fn assert_contains(&self, prefix: &str, text: &str) -> &Self {
        let is_found = self.text.lines().any(|line| line.starts_with(prefix) && line.contains(text));
        assert!(is_found, "no finding starts with {prefix:?} and contains {text:?}:\n{}", self.text);
        self
    }

    #[track_caller]
    pub fn assert_clean(&self) -> &Self {
        assert!(self.text.lines().all(|line| line.starts_with("ok") || line.starts_with("note")), "{}", self.text);
        self
    }
}
