//! Resolves `plugin_input` and `plugin_output` into the paths from sources through transforms to sinks.

use super::block::{Block, SpannedText};
use crate::row::format_suggestion;

/// The path of one source's rows to a plugin. Each index is a position within its stage.
#[derive(Clone)]
pub struct InputPath {
    pub source_index: usize,
    /// In the order in which the transforms are applied.
    pub transform_indexes: Vec<usize>,
}

/// Returns the input paths of each of `sinks`, which must not be empty. Reports undefined inputs, unused outputs and
/// cycles.
pub fn resolve_sink_inputs<'a>(
    sources: &[&Block<'a>],
    transforms: &[&Block<'a>],
    sinks: &[&Block<'a>],
) -> Vec<Vec<InputPath>> {
    let diagnostics = sinks[0].diagnostics();
    let mut graph = Graph::new(sources, transforms, sinks.len());
    let error_count_before = diagnostics.error_count();
    let mut transform_inputs = Vec::new();
    for (index, transform) in transforms.iter().enumerate() {
        transform_inputs.push(graph.resolve_inputs(transform, sources.len() + index - 1));
    }
    let last_producer_index = graph.producers.len() - 1;
    let sink_inputs: Vec<_> = sinks.iter().map(|sink| graph.resolve_inputs(sink, last_producer_index)).collect();
    graph.resolve_transform_paths(&transform_inputs);
    if diagnostics.error_count() == error_count_before {
        graph.report_unused_outputs();
    }
    sinks.iter().zip(&sink_inputs).map(|(sink, inputs)| graph.collect_paths(sink, inputs).unwrap_or_default()).collect()
}

/// A source or a transform.
struct Producer<'b, 'a> {
    block: &'b Block<'a>,
    output_name: Option<String>,
    is_consumed: bool,
    /// The paths that end at this plugin, once they are resolved.
    paths: Option<Vec<InputPath>>,
}

struct Graph<'b, 'a> {
    /// The sources, followed by the transforms.
    producers: Vec<Producer<'b, 'a>>,
    source_count: usize,
    /// Whether the job has one source, one sink and at most one transform, so that only one path is possible.
    has_single_path: bool,
}

impl<'b, 'a> Graph<'b, 'a> {
    fn new(sources: &[&'b Block<'a>], transforms: &[&'b Block<'a>], sink_count: usize) -> Self {
        let mut producers: Vec<Producer<'_, '_>> = Vec::new();
        for (index, &block) in sources.iter().chain(transforms).enumerate() {
            let output_name = block.get_text("plugin_output");
            if output_name.is_some() && producers.iter().any(|earlier| earlier.output_name == output_name) {
                block.add_error("plugin_output", "an earlier plugin has the same `plugin_output`");
            }
            let is_source = index < sources.len();
            let paths = is_source.then(|| vec![InputPath { source_index: index, transform_indexes: Vec::new() }]);
            producers.push(Producer { block, output_name, is_consumed: false, paths });
        }
        let has_single_path = sources.len() == 1 && sink_count == 1 && transforms.len() <= 1;
        Self { producers, source_count: sources.len(), has_single_path }
    }

    /// Returns the indexes of the producers that `consumer` reads. `previous_index` is the producer directly before it.
    fn resolve_inputs(&mut self, consumer: &Block<'_>, previous_index: usize) -> Vec<usize> {
        let names = consumer.get_list("plugin_input").unwrap_or_default();
        let inputs = if self.has_single_path || (names.is_empty() && self.is_implicit_chain()) {
            if names.iter().any(|name| self.find_producer(&name.text) != Some(previous_index)) {
                let message = "`plugin_input` does not match the preceding plugin, which is used as the input anyway";
                consumer.add_warning("plugin_input", message);
            }
            vec![previous_index]
        } else {
            self.resolve_named_inputs(consumer, &names)
        };
        for &input in &inputs {
            self.producers[input].is_consumed = true;
        }
        inputs
    }

    /// Returns whether the job has one source and no transform sets `plugin_input`.
    fn is_implicit_chain(&self) -> bool {
        let transforms = &self.producers[self.source_count..];
        self.source_count == 1 && transforms.iter().all(|transform| !transform.block.is_set("plugin_input"))
    }

    fn find_producer(&self, output_name: &str) -> Option<usize> {
        self.producers.iter().position(|producer| producer.output_name.as_deref() == Some(output_name))
    }

    fn resolve_named_inputs(&self, consumer: &Block<'_>, names: &[SpannedText]) -> Vec<usize> {
        if names.is_empty() {
            consumer.add_error("plugin_input", "`plugin_input` is missing: this job has several possible inputs");
        }
        let mut inputs = Vec::new();
        for name in names {
            if let Some(index) = self.find_producer(&name.text) {
                inputs.push(index);
                continue;
            }
            let output_names = self.producers.iter().filter_map(|producer| producer.output_name.as_deref());
            let suggestion = format_suggestion(&name.text, output_names);
            let message = format!("no source or transform has this `plugin_output`{suggestion}");
            consumer.diagnostics().add_error(name.span, message);
        }
        inputs
    }

    /// Resolves the paths of each transform from its entry in `transform_inputs`, and reports a cycle.
    fn resolve_transform_paths(&mut self, transform_inputs: &[Vec<usize>]) {
        // Transforms may be declared in any order. Each iteration resolves those whose inputs are resolved.
        for _ in 0..transform_inputs.len() {
            for (transform_index, inputs) in transform_inputs.iter().enumerate() {
                let producer_index = self.source_count + transform_index;
                let transform = &self.producers[producer_index];
                if transform.paths.is_none()
                    && let Some(mut paths) = self.collect_paths(transform.block, inputs)
                {
                    for path in &mut paths {
                        path.transform_indexes.push(transform_index);
                    }
                    self.producers[producer_index].paths = Some(paths);
                }
            }
        }
        if let Some(unresolved) = self.producers.iter().find(|producer| producer.paths.is_none()) {
            unresolved.block.add_error("plugin_input", "the `plugin_input` options of the transforms form a cycle");
        }
    }

    /// Returns the paths of the producers `inputs`, or `None` if one of them is not resolved.
    fn collect_paths(&self, consumer: &Block<'_>, inputs: &[usize]) -> Option<Vec<InputPath>> {
        let mut paths: Vec<InputPath> = Vec::new();
        for &input in inputs {
            for path in self.producers[input].paths.as_ref()? {
                if paths.iter().any(|earlier| earlier.source_index == path.source_index) {
                    let message = "this plugin would receive the rows of one source twice; use a second sink";
                    consumer.add_error("plugin_input", message);
                } else {
                    paths.push(path.clone());
                }
            }
        }
        Some(paths)
    }

    fn report_unused_outputs(&self) {
        for producer in self.producers.iter().filter(|producer| !producer.is_consumed) {
            let message = "the output of this plugin is unused; add its `plugin_output` to a `plugin_input`";
            producer.block.add_error("plugin_output", message);
        }
    }
}
