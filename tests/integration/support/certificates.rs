//! Certificates that the `openssl` command generates, and a Redis server that uses them.

use std::fs;
use std::process::Command;

use serde_json::json;
use tempfile::TempDir;

use super::{Deployment, Redis, ReservedPort};

/// The subject alternative names for a server on the loopback interface.
pub const LOOPBACK_HOSTS: &str = "DNS:localhost,IP:127.0.0.1";

const NEW_CERTIFICATE_ARGS: &str =
    "req -x509 -config /dev/null -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2";

/// A self-signed certificate authority, which is not in the system's trust store.
pub struct CertificateAuthority {
    pub ca_file: String,
    directory: TempDir,
}

/// The paths of PEM files. The files are deleted when their [`CertificateAuthority`] is dropped.
pub struct CertificateFiles {
    pub cert_file: String,
    pub key_file: String,
    /// Contains the certificate, followed by the key.
    pub combined_file: String,
}

impl CertificateAuthority {
    pub fn new() -> Self {
        let directory = TempDir::new().unwrap();
        let authority = Self { ca_file: directory.path().join("ca.pem").display().to_string(), directory };
        authority.run_openssl(&format!(
            "{NEW_CERTIFICATE_ARGS} -subj /CN=authority-{} -addext basicConstraints=critical,CA:TRUE \
             -keyout ca.key -out ca.pem",
            fastrand::u32(..)
        ));
        authority
    }

    /// Runs `openssl` in the directory of this authority. `args` is split at whitespace.
    pub fn run_openssl(&self, args: &str) {
        let output = Command::new("openssl").args(args.split_whitespace()).current_dir(&self.directory).output();
        let output = output.expect("openssl is not installed: run `scripts/servers install openssl`");
        assert!(output.status.success(), "openssl {args}: {}", String::from_utf8_lossy(&output.stderr));
    }

    pub fn get_path(&self, file_name: &str) -> String {
        self.directory.path().join(file_name).display().to_string()
    }

    /// Writes `<name>.pem` and `<name>.key` for a client or a server. `hosts` has the format of [`LOOPBACK_HOSTS`].
    pub fn issue_certificate(&self, name: &str, hosts: &str) -> CertificateFiles {
        self.run_openssl(&format!(
            "{NEW_CERTIFICATE_ARGS} -subj /CN={name} -addext subjectAltName={hosts} -CA ca.pem -CAkey ca.key \
             -keyout {name}.key -out {name}.pem"
        ));
        let cert_file = self.get_path(&format!("{name}.pem"));
        let key_file = self.get_path(&format!("{name}.key"));
        let combined_file = self.get_path(&format!("{name}.both.pem"));
        let combined_pem = [fs::read(&cert_file).unwrap(), fs::read(&key_file).unwrap()].concat();
        fs::write(&combined_file, combined_pem).unwrap();
        CertificateFiles { cert_file, key_file, combined_file }
    }

    /// Returns the broker settings for every `SSL` and `SASL_SSL` listener.
    pub fn build_kafka_settings(&self, hosts: &str) -> [String; 4] {
        [
            "ssl.keystore.type=PEM".to_owned(),
            format!("ssl.keystore.location={}", self.issue_certificate("broker", hosts).combined_file),
            "ssl.truststore.type=PEM".to_owned(),
            format!("ssl.truststore.location={}", self.ca_file),
        ]
    }
}

/// A Redis server that jobs connect to over TLS. The test sends its own commands to the plaintext port.
pub struct TlsRedis {
    pub redis: Redis,
    pub port: ReservedPort,
    ca_file: String,
}

impl TlsRedis {
    /// Starts a server that requires a client certificate only if `args` contains `--tls-auth-clients yes`.
    pub fn start(authority: &CertificateAuthority, hosts: &str, args: &[&str]) -> Self {
        let port = ReservedPort::reserve();
        let port_number = port.number.to_string();
        let files = authority.issue_certificate(&format!("redis-{port_number}"), hosts);
        let ca_file = authority.ca_file.clone();
        let mut server_args = vec!["--tls-port", &port_number, "--tls-auth-clients", "no"];
        server_args.extend(["--tls-cert-file", &files.cert_file, "--tls-key-file", &files.key_file]);
        server_args.extend(["--tls-ca-cert-file", &ca_file]);
        server_args.extend(args);
        Self { redis: Redis::with_args(&server_args), port, ca_file }
    }
}

impl Deployment for TlsRedis {
    fn get_source_options(&self) -> serde_json::Value {
        json!({ "host": "localhost", "port": self.port.number, "tls": { "ca_file": self.ca_file } })
    }

    fn get_nodes(&self) -> Vec<&Redis> {
        vec![&self.redis]
    }

    fn get_primaries(&self) -> Vec<&Redis> {
        vec![&self.redis]
    }
}
