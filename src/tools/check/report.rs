//! The output of `check`, as text and as JSON.

use std::fmt;

use serde::Serialize;

use super::findings::{Finding, Findings, Level, Subject};
use super::requirements::Requirements;
use crate::error::Error;
use crate::text::align_columns;

#[derive(Serialize)]
pub struct Report {
    #[serde(rename = "ok")]
    is_ok: bool,
    findings: Vec<Finding>,
    /// One element per pipeline with `--offline`; otherwise empty.
    #[serde(rename = "needs", skip_serializing_if = "Vec::is_empty")]
    requirements: Vec<Requirements>,
}

impl Report {
    pub(super) fn new(findings: Findings, requirements: Vec<Requirements>) -> Self {
        let findings = findings.into_vec();
        Self { is_ok: findings.iter().all(|finding| finding.level != Level::Problem), findings, requirements }
    }

    /// Returns the report for a job file that could not be loaded.
    pub fn from_diagnostics(diagnostics: &[String]) -> Self {
        let mut findings = Findings::default();
        for diagnostic in diagnostics {
            findings.add_error(Subject::Job, &Error::usage(diagnostic));
        }
        Self::new(findings, Vec::new())
    }

    pub fn is_ok(&self) -> bool {
        self.is_ok
    }

    /// Returns whether a problem is in the job file, or in a file that it names.
    pub fn has_usage_error(&self) -> bool {
        self.findings.iter().any(|finding| finding.is_usage_error)
    }

    fn count_findings(&self, level: Level) -> usize {
        self.findings.iter().filter(|finding| finding.level == level).count()
    }

    fn has_multiple_pipelines(&self) -> bool {
        let mut names = self.findings.iter().filter_map(|finding| finding.pipeline.as_ref());
        let first_name = names.next();
        names.any(|name| Some(name) != first_name)
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shows_pipeline_names = self.has_multiple_pipelines();
        let mut lines = Vec::new();
        for finding in &self.findings {
            let subject = match &finding.pipeline {
                Some(pipeline) if shows_pipeline_names => format!("{pipeline}: {}", finding.subject.as_str()),
                _ => finding.subject.as_str().to_owned(),
            };
            lines.push(vec![finding.level.get_label().to_owned(), subject, finding.message.clone()]);
        }
        f.write_str(&align_columns(&lines))?;
        for requirements in &self.requirements {
            write!(f, "\n{requirements}")?;
        }
        let problem_count = self.count_findings(Level::Problem);
        let warning_count = self.count_findings(Level::Warning);
        write!(f, "\nproblems: {problem_count}, warnings: {warning_count}")
    }
}
