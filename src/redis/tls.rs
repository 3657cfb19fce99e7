//! Builds a TLS connector from PEM files, and chooses the names that certificates are verified against.

use std::fmt::Display;
use std::path::Path;

use indexmap::IndexSet;
use native_tls::{Certificate, Identity};
use openssl::pkey::PKey;
use openssl::x509::X509;
use parking_lot::Mutex;
use tokio::net::TcpStream;
use tokio_native_tls::{TlsConnector, TlsStream};

use crate::error::{Error, Result};
use crate::job::{Address, TlsConfig};

/// The TLS settings that all nodes of a deployment share.
pub struct TlsContext {
    connector: TlsConnector,
    /// The option `tls.server_name`.
    server_name: Option<String>,
    seed_hosts: Vec<String>,
    /// It is tried first, so that only the first connections to a deployment can have failed handshakes.
    last_verified_name: Mutex<String>,
}

impl TlsContext {
    pub fn new(config: &TlsConfig, seeds: &[Address]) -> Result<Self> {
        Ok(Self {
            connector: build_connector(config)?,
            server_name: config.server_name.clone(),
            seed_hosts: seeds.iter().map(|seed| seed.host.clone()).collect(),
            last_verified_name: Mutex::default(),
        })
    }

    /// Returns the names of which the certificate of `host` must have one, in the order in which to try them. A cluster
    /// or a sentinel may announce an IP address for a node whose certificate has only a configured host name.
    pub fn list_names<'a>(&'a self, host: &'a str) -> Vec<&'a str> {
        if let Some(server_name) = &self.server_name {
            return vec![server_name];
        }
        let seed_hosts = self.seed_hosts.iter().map(String::as_str);
        if seed_hosts.clone().any(|seed_host| seed_host == host) {
            return vec![host];
        }
        let mut names = Vec::from_iter(IndexSet::<_>::from_iter(std::iter::once(host).chain(seed_hosts)));
        let last_verified_name = self.last_verified_name.lock();
        names.sort_by_key(|name| *name != *last_verified_name);
        names
    }

    /// Performs the handshake on `socket`, and verifies that the certificate is valid for `name`.
    pub async fn connect(&self, name: &str, socket: TcpStream) -> Result<TlsStream<TcpStream>, native_tls::Error> {
        let stream = self.connector.connect(name, socket).await?;
        name.clone_into(&mut self.last_verified_name.lock());
        Ok(stream)
    }
}

fn build_connector(config: &TlsConfig) -> Result<TlsConnector> {
    let mut builder = native_tls::TlsConnector::builder();
    if let Some(ca_file) = &config.ca_file {
        builder.disable_built_in_roots(true);
        for der in read_certificates(ca_file)? {
            let root = Certificate::from_der(&der).map_err(|error| build_invalid_file_error(ca_file, error))?;
            builder.add_root_certificate(root);
        }
    }
    if let Some((cert_file, key_file)) = &config.identity {
        builder.identity(read_identity(cert_file, key_file)?);
    }
    let connector = builder.build().map_err(|error| Error::usage(format!("cannot set up TLS for Redis: {error}")))?;
    Ok(connector.into())
}

/// Returns the certificates of a PEM file as DER. Fails if the file has none.
pub fn read_certificates(path: &Path) -> Result<Vec<Vec<u8>>> {
    let certificates = X509::stack_from_pem(&read_file(path)?).unwrap_or_default();
    let encoded: Result<Vec<_>, _> = certificates.iter().map(|certificate| certificate.to_der()).collect();
    match encoded {
        Ok(encoded) if !encoded.is_empty() => Ok(encoded),
        _ => Err(build_invalid_file_error(path, "it contains no PEM certificate")),
    }
}

fn read_identity(cert_file: &Path, key_file: &Path) -> Result<Identity> {
    // Without a passphrase argument, even an empty one, OpenSSL would prompt for it on the terminal.
    let private_key = PKey::private_key_from_pem_passphrase(&read_file(key_file)?, b"")
        .map_err(|_| build_invalid_file_error(key_file, "it contains no unencrypted PEM key"))?;
    let public_key = X509::from_der(&read_certificates(cert_file)?[0]).and_then(|certificate| certificate.public_key());
    if !public_key.is_ok_and(|public_key| public_key.public_eq(&private_key)) {
        return Err(build_invalid_file_error(key_file, format_args!("it is not the key of {}", cert_file.display())));
    }
    let pkcs8_key =
        private_key.private_key_to_pem_pkcs8().map_err(|error| build_invalid_file_error(key_file, error))?;
    Identity::from_pkcs8(&read_file(cert_file)?, &pkcs8_key).map_err(|error| build_invalid_file_error(cert_file, error))
}

fn read_file(path: &Path) -> Result<Vec<u8>> {
    std::fs::read(path).map_err(|error| build_invalid_file_error(path, error))
}

fn build_invalid_file_error(path: &Path, reason: impl Display) -> Error {
    Error::usage(format!("cannot use {}: {reason}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_context(server_name: Option<&str>) -> TlsContext {
        let config = TlsConfig { server_name: server_name.map(String::from), ..TlsConfig::default() };
        let seeds = ["a.example", "b.example", "a.example"].map(|host| Address { host: host.to_owned(), port: 6379 });
        TlsContext::new(&config, &seeds).unwrap()
    }

    #[test]
    fn only_an_announced_host_may_have_the_certificate_of_a_configured_host() {
        let context = build_context(None);
        assert_eq!(context.list_names("b.example"), ["b.example"]);
        assert_eq!(context.list_names("10.0.0.1"), ["10.0.0.1", "a.example", "b.example"]);
        *context.last_verified_name.lock() = "b.example".to_owned();
        assert_eq!(context.list_names("10.0.0.1"), ["b.example", "10.0.0.1", "a.example"]);
    }

    #[test]
    fn the_server_name_replaces_all_other_names() {
        let context = build_context(Some("redis.example"));
        for host in ["a.example", "10.0.0.1"] {
            assert_eq!(context.list_names(host), ["redis.example"]);
        }
    }
}
