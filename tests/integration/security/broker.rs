//! A broker with ACLs and one listener for each security protocol.

use std::sync::LazyLock;

use serde_json::json;

use crate::support::{CertificateAuthority, Job, KafkaClient, KafkaCluster, ReservedPort, encode_kafka_string};

pub const PLAIN_PASSWORD: &str = "pl4in-s3cret";
pub const SCRAM_PASSWORD: &str = "scr4m-s3cret";

/// The users `plain` and `scram` and the certificate `client` are superusers. The user `limited` needs ACLs.
pub struct SecuredBroker {
    pub authority: CertificateAuthority,
    /// This listener requires a client certificate.
    pub ssl: ReservedPort,
    pub sasl_ssl: ReservedPort,
    pub sasl_plaintext: ReservedPort,
    cluster: KafkaCluster,
}

/// The discriminants are the codes in the Kafka protocol.
#[derive(Clone, Copy, PartialEq)]
pub enum Resource {
    Topic = 2,
    Group = 3,
    TransactionalId = 5,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Operation {
    Read = 3,
    Write = 4,
    Create = 5,
    DescribeConfigs = 10,
}

/// Allows one operation on every resource whose name starts with `name_prefix`.
#[derive(PartialEq)]
pub struct Acl {
    pub resource: Resource,
    pub name_prefix: String,
    pub operation: Operation,
}

impl Acl {
    pub fn new(resource: Resource, name_prefix: impl Into<String>, operation: Operation) -> Self {
        Self { resource, name_prefix: name_prefix.into(), operation }
    }
}

impl SecuredBroker {
    pub fn get_shared() -> &'static Self {
        static SHARED: LazyLock<SecuredBroker> = LazyLock::new(|| SecuredBroker::with_settings(&[]));
        &SHARED
    }

    /// Starts another broker, with `extra_settings` for `scripts/servers kafka`.
    pub fn with_settings(extra_settings: &[&str]) -> Self {
        let authority = CertificateAuthority::new();
        let [ssl, sasl_ssl, sasl_plaintext] = std::array::from_fn(|_| ReservedPort::reserve());
        let mut settings = Vec::from(authority.build_kafka_settings("IP:127.0.0.1"));
        settings.extend([
            format!(
                "listeners=PLAINTEXT://127.0.0.1:{{port}},CONTROLLER://127.0.0.1:{{controller_port}},\
                 SSL://{},SASL_SSL://{},SASL_PLAINTEXT://{}",
                ssl.get_address(),
                sasl_ssl.get_address(),
                sasl_plaintext.get_address()
            ),
            "listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SSL:SSL,SASL_SSL:SASL_SSL,\
             SASL_PLAINTEXT:SASL_PLAINTEXT"
                .to_owned(),
            "listener.name.ssl.ssl.client.auth=required".to_owned(),
            "sasl.enabled.mechanisms=PLAIN,SCRAM-SHA-256,SCRAM-SHA-512".to_owned(),
            "authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer".to_owned(),
            "super.users=User:ANONYMOUS;User:plain;User:scram;User:CN=client".to_owned(),
            format!("scram=scram:{SCRAM_PASSWORD}"),
        ]);
        let plain_module = format!(
            "plain.PlainLoginModule required user_plain=\"{PLAIN_PASSWORD}\" user_limited=\"{PLAIN_PASSWORD}\""
        );
        let scram_module = "scram.ScramLoginModule required";
        for listener in ["sasl_ssl", "sasl_plaintext"] {
            for (mechanism, module) in
                [("plain", &*plain_module), ("scram-sha-256", scram_module), ("scram-sha-512", scram_module)]
            {
                settings.push(format!(
                    "listener.name.{listener}.{mechanism}.sasl.jaas.config=org.apache.kafka.common.security.{module};"
                ));
            }
        }
        let settings: Vec<_> = settings.iter().map(String::as_str).chain(extra_settings.iter().copied()).collect();
        let cluster = KafkaCluster::start_single_broker(&settings);
        // The broker does not respond on any listener until it has loaded its ACLs.
        cluster.create_client().create_topic("ready", 1, &[]);
        Self { authority, ssl, sasl_ssl, sasl_plaintext, cluster }
    }

    /// Returns a client for the plaintext listener, on which every operation is allowed.
    pub fn create_client(&self) -> KafkaClient {
        self.cluster.create_client()
    }

    /// Connects `job` as the user `limited`, and grants that user only the ACLs that the job needs.
    pub fn with_job_user(&self, job: Job) -> Job {
        let config = json!({
            "security.protocol": "SASL_PLAINTEXT", "sasl.mechanism": "PLAIN",
            "sasl.username": "limited", "sasl.password": PLAIN_PASSWORD,
        });
        self.grant_required_acls(&job);
        job.with_kafka(&self.create_client())
            .with_sink_option("bootstrap.servers", self.sasl_plaintext.get_address())
            .with_sink_option("kafka.config", config)
    }

    /// Grants the user `limited` the ACLs that `check --offline` lists.
    pub fn grant_required_acls(&self, job: &Job) {
        let mut acls = Vec::new();
        for acl in job.get_requirements()["kafka_acls"].as_array().unwrap() {
            let resource = match acl["resource"].as_str().unwrap() {
                "topic" => Resource::Topic,
                "group" => Resource::Group,
                _ => Resource::TransactionalId,
            };
            for operation in acl["operations"].as_array().unwrap() {
                let operation = match operation.as_str().unwrap() {
                    "Create" => Operation::Create,
                    "Write" => Operation::Write,
                    "Read" => Operation::Read,
                    _ => Operation::DescribeConfigs,
                };
                acls.push(Acl::new(resource, acl["name"].as_str().unwrap(), operation));
            }
        }
        self.grant_acls(&acls);
    }

    /// Grants `acls` to the user `limited`.
    pub fn grant_acls(&self, acls: &[Acl]) {
        const CREATE_ACLS_API_KEY: u16 = 30;
        let reply = self.create_client().send_raw_request(CREATE_ACLS_API_KEY, 1, &encode_create_acls_request(acls));
        // The throttle time and the result count precede the first error code.
        assert_eq!(reply[8..10], [0, 0], "the broker rejected the ACLs");
        // The broker applies metadata changes in order, so the ACLs are in effect once a later topic is visible.
        self.create_client().create_topic(&format!("after-acls-{}", fastrand::u64(..)), 1, &[]);
    }
}

/// Encodes version 1 of the `CreateAcls` request, for which the rdkafka crate has no function.
fn encode_create_acls_request(acls: &[Acl]) -> Vec<u8> {
    const PATTERN_TYPE_PREFIXED: u8 = 4;
    const PERMISSION_TYPE_ALLOW: u8 = 3;
    let mut request = Vec::from((acls.len() as u32).to_be_bytes());
    for acl in acls {
        request.push(acl.resource as u8);
        request.extend(encode_kafka_string(&acl.name_prefix));
        request.push(PATTERN_TYPE_PREFIXED);
        request.extend(encode_kafka_string("User:limited"));
        request.extend(encode_kafka_string("*"));
        request.push(acl.operation as u8);
        request.push(PERMISSION_TYPE_ALLOW);
    }
    request
}
