//! Measures end-to-end latency with probes: new keys that are timed from the write to Redis to a Kafka consumer.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, ScopedJoinHandle, sleep};
use std::time::{Duration, Instant};

use rdkafka::Message;
use rdkafka::consumer::BaseConsumer;
use rdkafka::error::KafkaError;

use crate::dataset::Dataset;
use crate::harness::Harness;
use crate::job::JobFile;
use crate::support::{Redis, WAIT_TIMEOUT};

/// The table of the probes. It has its own topic, so that the consumer is not delayed by the records of a pass.
pub const PROBE_TABLE: &str = "probe";
const STOP_CHECK_INTERVAL: Duration = Duration::from_millis(50);

pub struct Probe {
    /// The scheduled time of the write, not the actual time, which avoids coordinated omission.
    pub scheduled_at: Instant,
    pub received_at: Option<Instant>,
}

/// Writes probes at a constant rate and consumes their records.
pub struct Prober<'a> {
    redis: &'a Redis,
    dataset: Dataset,
    consumer: BaseConsumer,
    /// The number of probes of all completed calls of `send_probes`, which is also the ID of the next probe.
    pub written_count: u64,
}

impl<'a> Prober<'a> {
    pub fn new(harness: &Harness, redis: &'a Redis, job_file: &JobFile) -> Self {
        let topic = job_file.get_topic(PROBE_TABLE);
        harness.kafka.create_topic(&topic, 3, &[("cleanup.policy", "compact")]);
        let consumer = harness.topics.create_consumer(&topic);
        Self { redis, dataset: harness.get_standard_dataset(), consumer, written_count: 0 }
    }

    /// Writes probes until `should_stop` returns true for the probes so far. Returns once all of them are received.
    pub fn send_probes(&mut self, writes_per_second: u32, should_stop: impl FnMut(&[Probe]) -> bool) -> Vec<Probe> {
        let is_stopped = AtomicBool::new(false);
        let (sender, receiver) = mpsc::channel();
        let writer = ProbeWriter {
            connection: self.redis.connect().unwrap(),
            dataset: self.dataset,
            first_id: self.written_count,
            writes_per_second,
        };
        let probes = thread::scope(|scope| {
            let writer_thread = scope.spawn(|| writer.write_probes(sender, &is_stopped));
            self.receive_probes(receiver, &writer_thread, &is_stopped, should_stop)
        });
        self.written_count += probes.len() as u64;
        probes
    }

    /// Takes `scheduled_writes` by value, so that a panic here drops it, which stops the writer thread.
    fn receive_probes(
        &self,
        scheduled_writes: Receiver<Instant>,
        writer_thread: &ScopedJoinHandle<()>,
        is_stopped: &AtomicBool,
        mut should_stop: impl FnMut(&[Probe]) -> bool,
    ) -> Vec<Probe> {
        let started_at = Instant::now();
        let mut checked_at = started_at;
        let mut probes = Vec::new();
        let mut received_count = 0;
        loop {
            // The channel is drained last, so that `probes` has the polled probe, and every probe of a finished writer.
            let is_writer_finished = writer_thread.is_finished();
            let poll_result = self.consumer.poll(Duration::from_millis(10));
            probes.extend(scheduled_writes.try_iter().map(|scheduled_at| Probe { scheduled_at, received_at: None }));
            match poll_result {
                Some(Ok(record)) => {
                    self.mark_received(&mut probes, parse_row_id(&record));
                    received_count += 1;
                }
                None | Some(Err(KafkaError::PartitionEOF(_))) => {}
                Some(Err(error)) => panic!("cannot consume the probes: {error}"),
            }
            if is_writer_finished && received_count == probes.len() {
                return probes;
            }
            if checked_at.elapsed() > STOP_CHECK_INTERVAL {
                checked_at = Instant::now();
                let probe_count = probes.len();
                assert!(started_at.elapsed() < WAIT_TIMEOUT, "timed out with {received_count} of {probe_count} probes");
                if should_stop(&probes) {
                    is_stopped.store(true, Ordering::Relaxed);
                }
            }
        }
    }

    /// Panics if the probe with this `id` was already received, in this call of `send_probes` or an earlier one.
    fn mark_received(&self, probes: &mut [Probe], id: u64) {
        let index = id.checked_sub(self.written_count).unwrap_or_else(|| panic!("received probe {id} twice"));
        let probe = &mut probes[index as usize];
        assert!(probe.received_at.is_none(), "received probe {id} twice");
        probe.received_at = Some(Instant::now());
    }
}

/// Deletes the probes, so that later scenarios read the dataset as it was loaded.
impl Drop for Prober<'_> {
    fn drop(&mut self) {
        let keys: Vec<String> = self.redis.try_query(&format!("KEYS {PROBE_TABLE}:*")).unwrap_or_default();
        for chunk in keys.chunks(1000) {
            let _ = self.redis.try_send::<()>(redis::cmd("DEL").arg(chunk));
        }
    }
}

struct ProbeWriter {
    connection: redis::Connection,
    dataset: Dataset,
    first_id: u64,
    writes_per_second: u32,
}

impl ProbeWriter {
    /// Sends the scheduled time of each probe to `scheduled_writes` before it writes the probe to Redis.
    fn write_probes(mut self, scheduled_writes: Sender<Instant>, is_stopped: &AtomicBool) {
        let columns = self.dataset.build_columns();
        let started_at = Instant::now();
        let mut scheduled_at = started_at;
        let mut probe_count = 0;
        while !is_stopped.load(Ordering::Relaxed) {
            sleep(scheduled_at.saturating_duration_since(Instant::now()));
            let mut pipeline = redis::pipe();
            while scheduled_at <= Instant::now() {
                let id = self.first_id + probe_count;
                pipeline.set(format!("{PROBE_TABLE}:{id}"), self.dataset.generate_value(&columns, id));
                if scheduled_writes.send(scheduled_at).is_err() {
                    return;
                }
                probe_count += 1;
                scheduled_at = started_at + Duration::from_secs(probe_count) / self.writes_per_second;
            }
            pipeline.exec(&mut self.connection).unwrap();
            sleep(Duration::from_millis(1));
        }
    }
}

/// Returns the `id` column of a JSON record, which is its first field.
pub fn parse_row_id(record: &impl Message) -> u64 {
    let json = str::from_utf8(record.payload().expect("received a tombstone for a key that exists")).unwrap();
    json.split([':', ',']).nth(1).unwrap().parse().unwrap()
}
