//! The reference measurements that the goals of batch jobs are relative to. Each is measured once and cached.

use std::net::TcpStream;
use std::time::Instant;
use std::{fs, thread};

use crate::batch::{BatchBenchmark, assert_row_count};
use crate::dataset::{Dataset, Deployment};
use crate::harness::Harness;
use crate::job::{Job, Transport};
use crate::process::Program;
use crate::raw_read::read_dataset;
use crate::redis_source::RedisSource;
use crate::support::Redis;

#[derive(Clone, Copy)]
pub struct RawReadUsage {
    pub elapsed_seconds: f64,
    pub redis_cpu_seconds: f64,
}

#[derive(Default)]
pub struct ReferenceCache {
    raw_reads: Vec<CachedRawRead>,
    /// The elapsed time of the standard job: the standard dataset with the default settings.
    pub standard_job_seconds: Option<f64>,
}

struct CachedRawRead {
    dataset: Dataset,
    declared_column_count: Option<usize>,
    usage: RawReadUsage,
}

pub fn get_standard_job_seconds(harness: &mut Harness) -> f64 {
    if let Some(seconds) = harness.reference_cache.standard_job_seconds {
        return seconds;
    }
    let benchmark = BatchBenchmark::new("standard job", Job::new(harness.get_standard_dataset()));
    let seconds = benchmark.measure_fastest_run(harness, Program::Keyferry).usage.elapsed_seconds;
    harness.reference_cache.standard_job_seconds = Some(seconds);
    seconds
}

/// Returns the usage of the fastest raw read of the dataset and the columns that `job` reads.
pub fn get_raw_read_usage(harness: &mut Harness, job: Job) -> RawReadUsage {
    let Job { dataset, declared_column_count, .. } = job;
    for cached in &harness.reference_cache.raw_reads {
        if cached.dataset == dataset && cached.declared_column_count == declared_column_count {
            return cached.usage;
        }
    }

    let source = harness.load_dataset(dataset);
    let column_names: Vec<_> = job.get_declared_columns().into_iter().map(|column| column.name).collect();
    let reader = RawReader {
        source: &source,
        hash_fields: declared_column_count.is_some().then_some(&column_names),
        certificate_pem: fs::read(&harness.tls_files.certificate_path).unwrap(),
    };
    let usages = (0..harness.args.repeat_count).map(|_| reader.read_all_nodes());
    let usage = usages.min_by(|left, right| left.elapsed_seconds.total_cmp(&right.elapsed_seconds)).unwrap();
    harness.reference_cache.raw_reads.push(CachedRawRead { dataset, declared_column_count, usage });
    usage
}

struct RawReader<'a> {
    source: &'a RedisSource,
    hash_fields: Option<&'a [String]>,
    certificate_pem: Vec<u8>,
}

impl RawReader<'_> {
    /// Reads the nodes in parallel, and checks the row count.
    fn read_all_nodes(&self) -> RawReadUsage {
        let initial_cpu_seconds = self.source.get_cpu_seconds();
        let started_at = Instant::now();
        let row_count = thread::scope(|scope| {
            let threads: Vec<_> = self.source.nodes.iter().map(|node| scope.spawn(|| self.read_node(node))).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).sum()
        });
        assert_row_count(row_count, self.source.dataset.row_count);
        RawReadUsage {
            elapsed_seconds: started_at.elapsed().as_secs_f64(),
            redis_cpu_seconds: self.source.get_cpu_seconds() - initial_cpu_seconds,
        }
    }

    /// Returns the row count of `node`.
    fn read_node(&self, node: &Redis) -> u64 {
        let dataset = &self.source.dataset;
        let is_tls = dataset.deployment == Deployment::StandaloneWithTls;
        let port = if is_tls { self.source.open_port(Transport::Tls) } else { node.get_port() };
        let socket = TcpStream::connect(("127.0.0.1", port)).unwrap();
        socket.set_nodelay(true).unwrap();
        if !is_tls {
            return read_dataset(socket, dataset, self.hash_fields);
        }
        let certificate = native_tls::Certificate::from_pem(&self.certificate_pem).unwrap();
        let connector = native_tls::TlsConnector::builder().add_root_certificate(certificate).build().unwrap();
        read_dataset(connector.connect("127.0.0.1", socket).unwrap(), dataset, self.hash_fields)
    }
}
