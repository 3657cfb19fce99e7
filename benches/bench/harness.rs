//! The state that all scenarios share: the servers, the loaded datasets and the report.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::rc::Rc;
use std::time::Duration;
use std::{env, fs};

use tempfile::TempDir;

use crate::Args;
use crate::dataset::Dataset;
use crate::delay_proxy::start_delay_proxy;
use crate::job::Transport;
use crate::redis_source::RedisSource;
use crate::reference::ReferenceCache;
use crate::report::Report;
use crate::support::{KafkaClient, KafkaCluster, ReservedPort, SchemaRegistry};
use crate::topics::TopicClient;

pub const DEFAULT_ROW_COUNT: u64 = 2_000_000;

pub struct Harness {
    pub args: Args,
    pub report: Report,
    pub reference_cache: ReferenceCache,
    pub kafka: KafkaClient,
    pub topics: TopicClient,
    pub tls_files: TlsFiles,
    pub seatunnel_home: Option<PathBuf>,
    /// Whether the baseline binary runs first in the next pair of runs.
    pub is_baseline_first: bool,
    sources: Vec<Rc<RedisSource>>,
    registry: Option<SchemaRegistry>,
    broker: Broker,
    directory: TempDir,
}

/// A self-signed certificate for 127.0.0.1, which both Redis and Kafka present.
pub struct TlsFiles {
    pub certificate_path: String,
    pub key_path: String,
    /// The key and the certificate in one PEM file, for Kafka.
    keystore_path: String,
}

impl TlsFiles {
    fn generate(directory: &Path) -> Self {
        let certificate_path = join_path(directory, "cert.pem");
        let key_path = join_path(directory, "key.pem");
        let output = Command::new("openssl")
            .args("req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=bench".split(' '))
            .args(["-keyout", &key_path, "-out", &certificate_path, "-addext", "subjectAltName=IP:127.0.0.1"])
            .output()
            .unwrap();
        assert!(output.status.success(), "openssl failed: {}", String::from_utf8_lossy(&output.stderr));

        let keystore_path = join_path(directory, "keystore.pem");
        let keystore = [fs::read(&key_path).unwrap(), fs::read(&certificate_path).unwrap()].concat();
        fs::write(&keystore_path, keystore).unwrap();
        Self { certificate_path, key_path, keystore_path }
    }
}

/// A Kafka broker with one listener for each [`Transport`].
struct Broker {
    cluster: KafkaCluster,
    tls_port: ReservedPort,
    delay_proxy_port: u16,
    _delayed_listener_port: ReservedPort,
}

impl Broker {
    fn start(tls_files: &TlsFiles) -> Self {
        let tls_port = ReservedPort::reserve();
        let delayed_listener_port = ReservedPort::reserve();
        let delay_proxy_port = start_delay_proxy(delayed_listener_port.number);
        let direct_listeners = format!("PLAINTEXT://127.0.0.1:{{port}},SSL://{}", tls_port.get_address());
        let delayed_listener = format!("DELAYED://{}", delayed_listener_port.get_address());
        let cluster = KafkaCluster::start_single_broker(&[
            &format!("listeners={direct_listeners},{delayed_listener},CONTROLLER://127.0.0.1:{{controller_port}}"),
            // The DELAYED listener advertises the proxy's port, so that clients cannot bypass the proxy.
            &format!("advertised.listeners={direct_listeners},DELAYED://127.0.0.1:{delay_proxy_port}"),
            "listener.security.protocol.map=PLAINTEXT:PLAINTEXT,SSL:SSL,DELAYED:PLAINTEXT,CONTROLLER:PLAINTEXT",
            "ssl.keystore.type=PEM",
            &format!("ssl.keystore.location={}", tls_files.keystore_path),
            "num.partitions=3",
            "log.segment.delete.delay.ms=0",
        ]);
        Self { cluster, tls_port, delay_proxy_port, _delayed_listener_port: delayed_listener_port }
    }
}

impl Harness {
    pub fn start(args: Args) -> Self {
        let directory = TempDir::new().unwrap();
        let tls_files = TlsFiles::generate(directory.path());
        let broker = Broker::start(&tls_files);
        let kafka = broker.cluster.create_client();
        let seatunnel_home = env::var_os("SEATUNNEL_HOME").map(PathBuf::from);
        Self {
            report: Report::new(&args, seatunnel_home.as_deref()),
            reference_cache: ReferenceCache::default(),
            topics: TopicClient::new(&kafka.bootstrap_servers),
            is_baseline_first: false,
            sources: Vec::new(),
            registry: None,
            args,
            kafka,
            tls_files,
            seatunnel_home,
            broker,
            directory,
        }
    }

    /// Calls `measure`, and then deletes the topics. Records a panic as a failure of `name` and does not propagate it.
    pub fn run_isolated(&mut self, name: &str, measure: impl FnOnce(&mut Self)) {
        self.report.log_progress(name);
        let result = catch_unwind(AssertUnwindSafe(|| measure(self)));
        let cleanup_result = catch_unwind(AssertUnwindSafe(|| self.topics.delete_job_topics()));
        if let Err(payload) = result.and(cleanup_result) {
            self.report.failures.push(format!("{name}: {}", get_panic_message(&*payload)));
        }
    }

    /// Returns the dataset that most scenarios use: `--rows` JSON strings.
    pub fn get_standard_dataset(&self) -> Dataset {
        Dataset::new_strings(self.args.row_count)
    }

    /// Scales a duration that applies to [`DEFAULT_ROW_COUNT`] rows down to `--rows`, with a minimum of 2 s.
    pub fn scale_duration(&self, full_duration: Duration) -> Duration {
        let full_seconds = full_duration.as_secs();
        Duration::from_secs((full_seconds * self.args.row_count / DEFAULT_ROW_COUNT).clamp(2, full_seconds))
    }

    pub fn get_temporary_path(&self, file_name: &str) -> String {
        join_path(self.directory.path(), file_name)
    }

    pub fn get_bootstrap_servers(&self, transport: Transport) -> String {
        match transport {
            Transport::Plaintext => self.kafka.bootstrap_servers.clone(),
            Transport::Tls => self.broker.tls_port.get_address(),
            Transport::Delayed => format!("127.0.0.1:{}", self.broker.delay_proxy_port),
        }
    }

    /// Returns the URL of the schema registry, which is started on first use.
    pub fn get_registry_url(&mut self) -> String {
        self.registry.get_or_insert_with(SchemaRegistry::start).get_url()
    }

    /// Returns servers that hold `dataset`. Only the standard dataset and the most recently loaded one are cached.
    pub fn load_dataset(&mut self, dataset: Dataset) -> Rc<RedisSource> {
        if let Some(source) = self.sources.iter().find(|source| source.dataset == dataset) {
            return Rc::clone(source);
        }
        let standard_dataset = self.get_standard_dataset();
        self.sources.retain(|source| source.dataset == standard_dataset);

        let source = Rc::new(RedisSource::start(dataset, &self.tls_files));
        self.report.redis_version = source.get_server_version();
        self.sources.push(Rc::clone(&source));
        source
    }
}

fn join_path(directory: &Path, file_name: &str) -> String {
    directory.join(file_name).into_os_string().into_string().unwrap()
}

fn get_panic_message(payload: &(dyn Any + Send)) -> &str {
    match payload.downcast_ref::<String>() {
        Some(message) => message,
        None => payload.downcast_ref::<&str>().copied().unwrap_or("a panic without a message"),
    }
}
