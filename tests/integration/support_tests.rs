//! Tests of the audit and of the Kafka helpers in `support`, on which the other tests rely to detect failures.

use rdkafka::ClientConfig;
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};

use crate::support::{Audit, KafkaClient, Proxy, Record, Rows, WAIT_TIMEOUT};

fn build_history(entries: &[(&str, Option<&str>)]) -> Vec<Record> {
    let mut history = Vec::new();
    for (offset, (key, value)) in (0..).zip(entries) {
        history.push(Record { offset, key: (*key).into(), value: value.map(Vec::from), ..Record::default() });
    }
    history
}

#[test]
fn the_audit_reports_each_kind_of_violation() {
    let history = build_history(&[
        ("recreated", Some("1")),
        ("recreated", None),
        ("recreated", Some("1")),
        ("sent_twice", Some("1")),
        ("sent_twice", Some("1")),
        ("stale", Some("0")),
        ("deleted", Some("1")),
    ]);
    let rows: Rows = ["recreated", "sent_twice", "stale", "missing"].map(|key| (key.to_owned(), "1".to_owned())).into();

    let upsert_audit = Audit::from_upsert_topic(&history, &rows);
    assert_eq!(upsert_audit.lost, ["missing", "stale"]);
    assert_eq!(upsert_audit.duplicated, ["sent_twice"]);
    assert_eq!(upsert_audit.orphaned, ["deleted"]);
    assert!(upsert_audit.wrongly_deleted.is_empty());

    let batch_audit = Audit::from_full_batch(&history, &rows);
    assert_eq!(batch_audit.duplicated, ["recreated", "recreated", "sent_twice"]);
    assert_eq!(batch_audit.wrongly_deleted, ["recreated"]);
}

#[test]
fn the_audit_judges_each_partition() {
    let old_partition =
        build_history(&[("moved", Some("1")), ("moved", None), ("copied", Some("1")), ("deleted", Some("1"))]);
    let new_partition = build_history(&[("moved", Some("1")), ("copied", Some("1")), ("deleted", None)]);
    let rows: Rows = ["moved", "copied"].map(|key| (key.to_owned(), "1".to_owned())).into();

    for (old_index, new_index) in [(0, 1), (1, 0)] {
        let old_records = old_partition.iter().map(|record| Record { partition: old_index, ..record.clone() });
        let new_records = new_partition.iter().map(|record| Record { partition: new_index, ..record.clone() });
        let mut history: Vec<_> = old_records.chain(new_records).collect();
        history.sort_by_key(|record| record.partition);

        let audit = Audit::from_upsert_topic(&history, &rows);

        assert_eq!(audit.orphaned, ["copied", "deleted"]);
        assert!(audit.lost.is_empty() && audit.duplicated.is_empty(), "{audit}");
    }
}

#[test]
fn the_history_includes_a_commit_whose_reply_was_dropped_and_excludes_aborted_records() {
    let kafka = KafkaClient::get_shared();
    let proxy = Proxy::for_kafka(&kafka);
    let topic = format!("history-{}", fastrand::u64(..));
    kafka.create_topic(&topic, 2, &[]);
    let producer: BaseProducer = ClientConfig::new()
        .set("bootstrap.servers", proxy.get_addresses())
        .set("transactional.id", &topic)
        .create()
        .unwrap();
    producer.init_transactions(WAIT_TIMEOUT).unwrap();
    let send_in_transaction = |key: &str| {
        producer.begin_transaction().unwrap();
        producer.send(BaseRecord::to(&topic).partition(0).key(key).payload("1")).unwrap();
        producer.flush(WAIT_TIMEOUT).unwrap();
    };

    proxy.drop_commit_reply();
    send_in_transaction("committed");
    producer.commit_transaction(WAIT_TIMEOUT).unwrap();
    assert_eq!(proxy.get_dropped_reply_count(), 1);
    assert_eq!(kafka.read_history(&topic).len(), 1);

    send_in_transaction("aborted");
    assert_eq!(kafka.read_visible_records(&topic).len(), 1);
    producer.abort_transaction(WAIT_TIMEOUT).unwrap();
    assert_eq!(kafka.read_history(&topic).iter().map(Record::key_as_str).collect::<Vec<_>>(), ["committed"]);
}
