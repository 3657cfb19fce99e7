//! Formats the options of a job as HOCON.

use serde_json::{Map, Value, json};

pub(super) type Options = Map<String, Value>;

pub(super) struct PipelineOptions<'a> {
    pub source: &'a Options,
    pub sink: &'a Options,
}

/// Returns a job file with one plugin for each distinct source and sink of `pipelines`, in order of first use. If
/// there are several sources, each one without a `plugin_output` is named `source<index>`.
pub(super) fn format_job_file(env: &Options, pipelines: &[PipelineOptions]) -> String {
    let distinct_sources = remove_duplicates(pipelines.iter().map(|pipeline| pipeline.source));
    let distinct_sinks = remove_duplicates(pipelines.iter().map(|pipeline| pipeline.sink));
    let get_output_name = |source: &Options| {
        let index = distinct_sources.iter().position(|candidate| candidate == source).unwrap();
        source.get("plugin_output").cloned().unwrap_or_else(|| json!(format!("source{index}")))
    };

    let mut sources = distinct_sources.clone();
    let mut sinks = distinct_sinks;
    if sources.len() > 1 {
        for source in &mut sources {
            let output_name = get_output_name(source);
            source.insert("plugin_output".to_owned(), output_name);
        }
        for sink in &mut sinks {
            let sink_pipelines = pipelines.iter().filter(|pipeline| pipeline.sink == sink);
            let input_names = sink_pipelines.map(|pipeline| get_output_name(pipeline.source)).collect();
            sink.insert("plugin_input".to_owned(), input_names);
        }
    }
    let env = format_options(env);
    let sources = format_plugins("Redis", &sources);
    let sinks = format_plugins("Kafka", &sinks);
    format!("env {{\n{env}}}\nsource {{\n{sources}}}\nsink {{\n{sinks}}}\n")
}

fn remove_duplicates<'a>(plugins: impl Iterator<Item = &'a Options>) -> Vec<Options> {
    let mut distinct_plugins = Vec::new();
    for plugin in plugins {
        if !distinct_plugins.contains(plugin) {
            distinct_plugins.push(plugin.clone());
        }
    }
    distinct_plugins
}

fn format_plugins(plugin_name: &str, plugins: &[Options]) -> String {
    plugins.iter().map(|options| format!("  {plugin_name} {{\n{}  }}\n", format_options(options))).collect()
}

fn format_options(options: &Options) -> String {
    options.iter().map(|(name, value)| format!("    {name} = {value}\n")).collect()
}
