//! Reports what `run` will do with the job's stored state.

use std::sync::Arc;
use std::time::Duration;

use super::context::CheckContext;
use super::findings::{Findings, Level, Subject};
use crate::engine::{Plan, PlanDepth, RunOptions, plan_pipeline};
use crate::sink::kafka::KafkaClient;

/// Beyond these limits, counting the rows takes too long for a check.
const PLAN_DEPTH: PlanDepth = PlanDepth::IfChanged { max_row_count: 2_000_000, timeout: Duration::from_secs(20) };

pub fn check_state(context: &CheckContext<'_>, kafka: &Arc<KafkaClient>, findings: &mut Findings) {
    let result = plan_pipeline(context.job, &RunOptions::default(), context.resources, kafka, PLAN_DEPTH);
    let Some(plan) = findings.catch_error(Subject::State, result) else { return };
    for warning in &plan.warnings {
        findings.add(Level::Warning, Subject::State, warning);
    }
    let Plan { stored_row_count, rebuild_offset_count, .. } = plan;
    if rebuild_offset_count > 0 {
        let message = format!("run will rebuild its ledger from up to {rebuild_offset_count} records in its topics");
        findings.add(Level::Note, Subject::State, message);
    }
    if let Some(row_counts) = &plan.row_counts {
        let sent_count: u64 = row_counts.iter().map(|counts| counts.sent_count).sum();
        let deleted_count: u64 = row_counts.iter().map(|counts| counts.deleted_count).sum();
        findings.add(Level::Ok, Subject::State, format!("run will send {sent_count} rows and delete {deleted_count}"));
    } else if plan.has_changes {
        let message = "the job has too many rows to count what run will send: `keyferry repair --dry-run` has no limit";
        findings.add(Level::Warning, Subject::State, message);
    } else if plan.has_state && plan.warnings.is_empty() {
        let message = format!("the stored state, of {stored_row_count} rows, is compatible with the job");
        findings.add(Level::Ok, Subject::State, message);
    }
}
