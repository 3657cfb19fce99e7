//! The steps of a sequence, which depend only on its seed.

use std::fmt;

use fastrand::Rng;

use super::definition::{JobDefinition, Mode, TableDefinition};
use super::job_generator::{apply_random_edit, choose_value, generate_job};
use super::write::{Write, WriteFactory};

/// Truncating the tail of a log restarts the broker, so only the multiples of this seed do it.
const TAIL_TRUNCATION_SEED_INTERVAL: u64 = 100;

#[derive(Clone)]
pub struct Sequence {
    pub seed: u64,
    pub initial_data: Vec<Write>,
    pub initial_job: JobDefinition,
    /// Any subsequence of the steps can be executed too.
    pub steps: Vec<Step>,
}

#[derive(Clone)]
pub enum Step {
    Write(Vec<Write>),
    Edit {
        label: &'static str,
        job: JobDefinition,
    },
    Run(RunOptions),
    Reset(TableSelection),
    Repair(TableSelection),
    /// Deletes the state topic with this index modulo their count, or all of them.
    DeleteState {
        topic_index: Option<usize>,
    },
    ChangeTopic {
        topic: String,
        operation: TopicOperation,
    },
}

/// The value of `--table`, as the ID of a table. It selects all tables if it is `None`, or if the job has no table with
/// that ID and an explicit name.
pub type TableSelection = Option<u32>;

#[derive(Clone, Default)]
pub struct RunOptions {
    /// The tables for `--full`.
    pub full: Option<TableSelection>,
    pub crash_failpoint: Option<String>,
    /// Whether `check` runs first, and must predict the result.
    pub is_checked: bool,
    /// Whether the operator ignores a refusal, instead of running the command that it names.
    pub ignores_refusal: bool,
}

#[derive(Clone)]
pub enum TopicOperation {
    Delete,
    AddPartition,
    /// Deletes `percent` of the records of a partition, at its start. The partition is taken modulo their count.
    TruncateHead {
        partition: usize,
        percent: usize,
    },
    TruncateTail {
        partition: usize,
        percent: usize,
    },
    /// Runs another job, whose table has the data type of `table`, after `writes` to its database.
    RunOtherJob {
        table: TableDefinition,
        writes: Vec<Write>,
    },
    /// Writes a record without headers, whose key fits `table` but is not in Redis.
    AddForeignRow {
        table: TableDefinition,
    },
    /// Writes a record without headers over the live row of the job with this index, modulo their count.
    OverwriteRow {
        row_index: usize,
        is_tombstone: bool,
    },
}

impl Step {
    pub fn get_label(&self) -> &'static str {
        match self {
            Self::Write(_) => "write to Redis",
            Self::Edit { label, .. } => label,
            Self::Run(RunOptions { crash_failpoint: Some(_), .. }) => "run with a crash failpoint",
            Self::Run(RunOptions { full: Some(_), .. }) => "run --full",
            Self::Run(_) => "run",
            Self::Reset(_) => "reset",
            Self::Repair(_) => "repair",
            Self::DeleteState { .. } => "delete the state topic",
            Self::ChangeTopic { operation, .. } => match operation {
                TopicOperation::Delete => "delete a topic",
                TopicOperation::AddPartition => "add a partition",
                TopicOperation::TruncateHead { .. } => "truncate the head of a log",
                TopicOperation::TruncateTail { .. } => "truncate the tail of a log",
                TopicOperation::RunOtherJob { .. } => "run another job",
                TopicOperation::AddForeignRow { .. } => "add a row without headers",
                TopicOperation::OverwriteRow { .. } => "overwrite a row without headers",
            },
        }
    }

    pub fn is_tail_truncation(&self) -> bool {
        matches!(self, Self::ChangeTopic { operation: TopicOperation::TruncateTail { .. }, .. })
    }
}

impl Sequence {
    /// Generates a first run, followed by a few rounds of writes, operator actions and a command.
    pub fn generate(seed: u64) -> Self {
        const ROUND_COUNT: usize = 3;
        let mut rng = Rng::with_seed(seed);
        let mut write_factory = WriteFactory::default();
        let initial_data = write_factory.generate_initial_data(&mut rng);
        let mut initial_job = generate_job(&mut rng);
        let truncation_round = seed.is_multiple_of(TAIL_TRUNCATION_SEED_INTERVAL).then(|| rng.usize(..ROUND_COUNT));
        if truncation_round.is_some() {
            // A full batch ignores the contents of its topics.
            initial_job.mode = Mode::Incremental;
        }
        let mut generator = StepGenerator { rng, write_factory, job: initial_job.clone(), earlier_jobs: Vec::new() };

        let mut steps = vec![generator.generate_run()];
        for round in 0..ROUND_COUNT {
            steps.push(generator.generate_writes());
            if truncation_round == Some(round) {
                steps.push(generator.generate_truncation(true));
            }
            for _ in 0..choose_value([0, 1, 1, 1, 1, 2, 2, 2, 3, 3], &mut generator.rng) {
                steps.push(generator.generate_action());
            }
            steps.push(if round + 1 < ROUND_COUNT {
                generator.generate_command()
            } else {
                Step::Run(Default::default())
            });
        }
        Self { seed, initial_data, initial_job, steps }
    }
}

struct StepGenerator {
    rng: Rng,
    write_factory: WriteFactory,
    job: JobDefinition,
    earlier_jobs: Vec<JobDefinition>,
}

impl StepGenerator {
    fn generate_writes(&mut self) -> Step {
        // The tables of the previous job are included, so that rows change while their table is removed.
        let mut tables = self.job.bind_tables();
        tables.extend(self.earlier_jobs.last().into_iter().flat_map(JobDefinition::bind_tables));
        let mut writes = Vec::new();
        for _ in 0..self.rng.usize(3..8) {
            writes.extend(self.write_factory.generate_write(&tables[self.rng.usize(..tables.len())], &mut self.rng));
        }
        Step::Write(writes)
    }

    fn generate_selection(&mut self) -> TableSelection {
        let table_ids: Vec<_> = self.job.iter_tables().map(|table| table.id).collect();
        self.rng.choice(table_ids).filter(|_| self.rng.u8(..3) == 0)
    }

    fn generate_command(&mut self) -> Step {
        if self.job.mode != Mode::FullBatch && self.rng.u8(..8) == 0 {
            return Step::Repair(self.generate_selection());
        }
        self.generate_run()
    }

    fn generate_run(&mut self) -> Step {
        let full = (self.rng.u8(..10) == 0).then(|| self.generate_selection());
        let rng = &mut self.rng;
        let crash_failpoint = (rng.u8(..5) == 0)
            .then(|| format!("crash-{}-commit={}", choose_value(["before", "after"], rng), rng.u8(1..=5)));
        Step::Run(RunOptions { full, crash_failpoint, is_checked: rng.u8(..6) == 0, ignores_refusal: rng.u8(..4) == 0 })
    }

    fn generate_action(&mut self) -> Step {
        match self.rng.u8(..100) {
            0..16 if !self.earlier_jobs.is_empty() => {
                self.job = self.earlier_jobs.pop().unwrap();
                Step::Edit { label: "revert an edit", job: self.job.clone() }
            }
            0..58 => {
                self.earlier_jobs.push(self.job.clone());
                let label = apply_random_edit(&mut self.job, &mut self.rng);
                Step::Edit { label, job: self.job.clone() }
            }
            58..64 => Step::Reset(self.generate_selection()),
            64..71 => Step::DeleteState { topic_index: self.rng.bool().then(|| self.rng.usize(..4)) },
            71..77 => self.generate_truncation(false),
            _ => self.generate_topic_change(),
        }
    }

    fn generate_truncation(&mut self, is_tail: bool) -> Step {
        let topic = self.rng.choice(self.job.bind_tables()).unwrap().topic;
        let (partition, percent) = (self.rng.usize(..6), choose_value([20, 50, 80, 100], &mut self.rng));
        let operation = match is_tail {
            true => TopicOperation::TruncateTail { partition, percent },
            false => TopicOperation::TruncateHead { partition, percent },
        };
        Step::ChangeTopic { topic, operation }
    }

    fn generate_topic_change(&mut self) -> Step {
        let bound_table = self.rng.choice(self.job.bind_tables()).unwrap();
        let table = bound_table.table;
        let operation = match self.rng.u8(..12) {
            0..2 => TopicOperation::Delete,
            2..5 => TopicOperation::AddPartition,
            5..8 => {
                let writes = self.write_factory.generate_other_job_writes(&table, &mut self.rng);
                TopicOperation::RunOtherJob { table, writes }
            }
            8..11 => TopicOperation::AddForeignRow { table },
            _ => TopicOperation::OverwriteRow { row_index: self.rng.usize(..100), is_tombstone: self.rng.bool() },
        };
        Step::ChangeTopic { topic: bound_table.topic, operation }
    }
}

fn format_writes(writes: &[Write]) -> String {
    writes.iter().map(Write::to_string).collect::<Vec<_>>().join(", ")
}

impl fmt::Display for TopicOperation {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Delete | Self::AddPartition => Ok(()),
            Self::TruncateHead { partition, percent } | Self::TruncateTail { partition, percent } => {
                write!(formatter, "partition={partition} percent={percent}")
            }
            Self::RunOtherJob { writes, .. } => write!(formatter, "after {}", format_writes(writes)),
            Self::AddForeignRow { table } => write!(formatter, "for table #{}", table.id),
            Self::OverwriteRow { row_index, is_tombstone } => {
                write!(formatter, "row_index={row_index} is_tombstone={is_tombstone}")
            }
        }
    }
}

impl fmt::Display for Step {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}: ", self.get_label())?;
        match self {
            Self::Write(writes) => formatter.write_str(&format_writes(writes)),
            Self::Edit { job, .. } => write!(formatter, "{job}"),
            Self::Run(RunOptions { full, crash_failpoint, is_checked, ignores_refusal }) => {
                let options = [
                    full.map(|selection| selection.map_or("--full".to_owned(), |id| format!("--full --table #{id}"))),
                    crash_failpoint.clone(),
                    is_checked.then(|| "(after check)".to_owned()),
                    ignores_refusal.then(|| "(a refusal is ignored)".to_owned()),
                ];
                formatter.write_str(&options.into_iter().flatten().collect::<Vec<_>>().join(" "))
            }
            Self::Reset(Some(id)) | Self::Repair(Some(id)) => write!(formatter, "--table #{id}"),
            Self::DeleteState { topic_index: Some(index) } => write!(formatter, "topic_index={index}"),
            Self::Reset(None) | Self::Repair(None) | Self::DeleteState { topic_index: None } => {
                write!(formatter, "all")
            }
            Self::ChangeTopic { topic, operation } => write!(formatter, "{topic} {operation}"),
        }
    }
}

impl fmt::Display for Sequence {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(formatter, "    job: {}", self.initial_job)?;
        self.steps.iter().enumerate().try_for_each(|(index, step)| writeln!(formatter, "{index:>3} {step}"))
    }
}
