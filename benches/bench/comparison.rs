//! Compares the measured binary with the binary of `--baseline`.

use std::fmt;

use crate::harness::Harness;
use crate::process::{Program, ResourceUsage};
use crate::report::write_table;

const USAGE_HEADER: &str = "Job | Seconds | Baseline, s | Time ratio | Own CPU, s | Baseline CPU, s | CPU ratio | \
                            Peak MB | Baseline peak MB | Memory ratio";
const VALUE_HEADER: &str = "Measurement | keyferry | Baseline | Ratio";

/// The results of one measurement with each binary.
pub struct Pair<T> {
    pub keyferry: T,
    /// `None` without `--baseline`.
    pub baseline: Option<T>,
}

impl<T> Pair<T> {
    pub fn map<U>(&self, convert: impl Fn(&T) -> U) -> Pair<U> {
        Pair { keyferry: convert(&self.keyferry), baseline: self.baseline.as_ref().map(convert) }
    }
}

impl<T> FromIterator<Pair<T>> for Pair<Vec<T>> {
    fn from_iter<I: IntoIterator<Item = Pair<T>>>(pairs: I) -> Self {
        let (keyferry, baseline): (Vec<_>, Vec<_>) =
            pairs.into_iter().map(|pair| (pair.keyferry, pair.baseline)).unzip();
        Self { keyferry, baseline: baseline.into_iter().collect() }
    }
}

/// Calls `measure` for the measured binary and, with `--baseline`, for the baseline binary.
/// The order is swapped on every call, so that neither binary benefits from its position.
pub fn measure_pair<T>(harness: &mut Harness, mut measure: impl FnMut(&mut Harness, Program) -> T) -> Pair<T> {
    if harness.args.baseline.is_none() {
        return Pair { keyferry: measure(harness, Program::Keyferry), baseline: None };
    }
    let is_baseline_first = harness.is_baseline_first;
    harness.is_baseline_first = !is_baseline_first;
    if is_baseline_first {
        let baseline = Some(measure(harness, Program::Baseline));
        Pair { keyferry: measure(harness, Program::Keyferry), baseline }
    } else {
        let keyferry = measure(harness, Program::Keyferry);
        Pair { keyferry, baseline: Some(measure(harness, Program::Baseline)) }
    }
}

/// The tables of ratios in the report. They are empty without `--baseline`.
#[derive(Default)]
pub struct Comparison {
    usage_rows: Vec<String>,
    value_rows: Vec<String>,
    time_ratios: Ratios,
    cpu_ratios: Ratios,
    memory_ratios: Ratios,
}

impl Comparison {
    /// Adds the resource usage of a job, which counts toward the geometric means.
    pub fn add_usage(&mut self, name: &str, usage: Pair<ResourceUsage>) {
        let Pair { keyferry, baseline: Some(baseline) } = usage else { return };
        let cells = [
            name.to_owned(),
            format!("{:.2}", keyferry.elapsed_seconds),
            format!("{:.2}", baseline.elapsed_seconds),
            format_ratio(self.time_ratios.add_ratio(keyferry.elapsed_seconds, baseline.elapsed_seconds)),
            format!("{:.2}", keyferry.cpu_seconds),
            format!("{:.2}", baseline.cpu_seconds),
            format_ratio(self.cpu_ratios.add_ratio(keyferry.cpu_seconds, baseline.cpu_seconds)),
            format!("{:.0}", keyferry.peak_memory_bytes / 1e6),
            format!("{:.0}", baseline.peak_memory_bytes / 1e6),
            format_ratio(self.memory_ratios.add_ratio(keyferry.peak_memory_bytes, baseline.peak_memory_bytes)),
        ];
        self.usage_rows.push(cells.join(" | "));
    }

    /// Adds a single value, such as a latency, which does not count toward the geometric means.
    pub fn add_value(&mut self, name: &str, values: Pair<f64>, unit: &str) {
        let Pair { keyferry, baseline: Some(baseline) } = values else { return };
        let ratio = format_ratio(compute_ratio(keyferry, baseline));
        self.value_rows.push(format!("{name} | {keyferry:.2} {unit} | {baseline:.2} {unit} | {ratio}"));
    }
}

impl fmt::Display for Comparison {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        if !self.usage_rows.is_empty() {
            let [time, cpu, memory] = [&self.time_ratios, &self.cpu_ratios, &self.memory_ratios]
                .map(|ratios| format_ratio(ratios.compute_geometric_mean()));
            let mut rows = self.usage_rows.clone();
            rows.push(format!("Geometric mean | | | {time} | | | {cpu} | | | {memory}"));
            write_table(formatter, USAGE_HEADER, &rows)?;
        }
        write_table(formatter, VALUE_HEADER, &self.value_rows)
    }
}

#[derive(Default)]
struct Ratios(Vec<f64>);

impl Ratios {
    /// Records and returns the ratio, if it is defined.
    fn add_ratio(&mut self, value: f64, baseline_value: f64) -> Option<f64> {
        let ratio = compute_ratio(value, baseline_value)?;
        self.0.push(ratio);
        Some(ratio)
    }

    fn compute_geometric_mean(&self) -> Option<f64> {
        let log_sum: f64 = self.0.iter().map(|ratio| ratio.ln()).sum();
        (!self.0.is_empty()).then(|| (log_sum / self.0.len() as f64).exp())
    }
}

/// Returns `None` if either value is 0, as GNU time reports for less than 10 ms.
fn compute_ratio(value: f64, baseline_value: f64) -> Option<f64> {
    (value > 0.0 && baseline_value > 0.0).then(|| value / baseline_value)
}

fn format_ratio(ratio: Option<f64>) -> String {
    ratio.map_or_else(|| "n/a".to_owned(), |ratio| format!("{ratio:.3}"))
}
