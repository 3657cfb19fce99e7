//! Decides whether a split of a batch job starts a run, resumes one, or is skipped. No I/O.

use jiff::{SignedDuration, Timestamp};

use crate::ledger::manifest::{Manifest, Run};

/// A run that has been idle for longer restarts its scan, and also resends the rows that have changed since.
const MAX_IDLE_TIME: SignedDuration = SignedDuration::from_hours(1);

/// The run that a split is to work on.
pub struct BatchRun {
    pub id: String,
    /// Whether a split of this instance has started its run without finishing it.
    pub is_in_progress: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RunAction {
    Start,
    Resume,
    /// The split has already finished this run.
    Skip,
}

/// Chooses a run ID per split when `--run-id` is not given: the split's own unfinished run, or else the latest
/// unfinished run of another split, or else a new ID.
pub fn choose_run_ids(manifests: &[&Manifest], now: Timestamp) -> Vec<String> {
    let unfinished_runs = manifests.iter().map(|manifest| manifest.get_unfinished_run());
    let default_id = match unfinished_runs.clone().flatten().max_by_key(|run| run.started_at) {
        Some(latest_run) => latest_run.id.clone(),
        None => format!("{}-{:06x}", now.strftime("%Y%m%dT%H%M%SZ"), fastrand::u32(..1 << 24)),
    };
    unfinished_runs.map(|run| run.map_or(&default_id, |run| &run.id).clone()).collect()
}

/// Records `run` in the manifest. `is_outdated` means that the job now requires rows that the split has not read in
/// this run, which reopens a finished split while the run is in progress.
pub fn start_run(manifest: &mut Manifest, run: &BatchRun, is_outdated: bool, now: Timestamp) -> RunAction {
    let is_stale = now.duration_since(manifest.committed_at) > MAX_IDLE_TIME;
    let must_reopen = run.is_in_progress && (is_outdated || is_stale);
    let Some(stored_run) = manifest.run.as_mut().filter(|stored_run| stored_run.id == run.id) else {
        manifest.run = Some(Run { id: run.id.clone(), started_at: now, ..Run::default() });
        for table in &mut manifest.tables {
            table.sent_count = 0;
        }
        return RunAction::Start;
    };
    if stored_run.finished && !must_reopen {
        return RunAction::Skip;
    }
    stored_run.finished = false;
    if is_stale {
        stored_run.cursors.clear();
        stored_run.resends_changed_rows = true;
    }
    RunAction::Resume
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ledger::manifest::ScanCursor;

    fn create_unfinished(run_id: &str) -> Manifest {
        let cursors = [("node".to_owned(), ScanCursor { fingerprint: 1, next: Some(5) })].into();
        Manifest { run: Some(Run { id: run_id.to_owned(), cursors, ..Run::default() }), ..Manifest::default() }
    }

    fn create_finished(run_id: &str) -> Manifest {
        let mut manifest = create_unfinished(run_id);
        manifest.run.as_mut().unwrap().finished = true;
        manifest
    }

    #[test]
    fn a_run_that_some_splits_finished_is_resumed_only_by_the_others() {
        let now = Timestamp::default();
        let mut manifests = [create_finished("a"), create_unfinished("a"), create_finished("old")];
        assert_eq!(choose_run_ids(&manifests.each_ref(), now), ["a"; 3]);

        let run = BatchRun { id: "a".to_owned(), is_in_progress: true };
        let actions = manifests.each_mut().map(|manifest| start_run(manifest, &run, false, now));
        assert_eq!(actions, [RunAction::Skip, RunAction::Resume, RunAction::Start]);
        assert_eq!(start_run(&mut manifests[0], &run, true, now), RunAction::Resume);
    }

    #[test]
    fn splits_that_were_started_separately_each_resume_their_own_run() {
        let manifests = [&create_unfinished("a"), &create_unfinished("b")];
        assert_eq!(choose_run_ids(&manifests, Timestamp::default()), ["a", "b"]);
    }

    #[test]
    fn a_run_that_was_idle_for_over_an_hour_restarts_its_scan_and_resends_changed_rows() {
        let run = BatchRun { id: "a".to_owned(), is_in_progress: false };
        for (idle_minutes, is_stale) in [(59, false), (61, true)] {
            let mut manifest = create_unfinished("a");
            let now = Timestamp::default() + SignedDuration::from_mins(idle_minutes);
            assert_eq!(start_run(&mut manifest, &run, false, now), RunAction::Resume);
            let stored_run = manifest.run.unwrap();
            assert_eq!((stored_run.resends_changed_rows, stored_run.cursors.is_empty()), (is_stale, is_stale));
        }
    }
}
