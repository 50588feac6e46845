//! A blocking HTTP client whose connections start inside a namespace.

use std::sync::Arc;

use ureq::http::Request;
use ureq::tls::{Certificate, RootCerts, TlsConfig};

use crate::{Netns, TIMEOUT};

#[derive(Debug)]
pub struct Response {
    pub status: u16,
    pub content_type: String,
    pub body: String,
}

#[derive(Debug)]
pub(crate) struct Client {
    netns: Netns,
    pool: ureq::Agent,
}

impl Client {
    pub fn plain(netns: &Netns) -> Self {
        Self::new(netns, TlsConfig::default())
    }

    #[allow(
        deprecated,
        reason = "kube already brings ring, and loopback needs no post-quantum keys"
    )]
    pub fn trusting(netns: &Netns, ca_pem: &[u8]) -> Self {
        let ca = Certificate::from_pem(ca_pem).expect("parse the CA certificate");
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::new_with_certs(&[ca]))
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
        Self::new(netns, tls.build())
    }

    fn new(netns: &Netns, tls: TlsConfig) -> Self {
        let config = ureq::Agent::config_builder()
            .proxy(None)
            .http_status_as_error(false)
            .timeout_global(Some(TIMEOUT))
            .tls_config(tls);
        Self {
            netns: netns.clone(),
            pool: config.build().into(),
        }
    }

    pub fn send(
        &self,
        method: &str,
        url: &str,
        headers: &[(&str, &str)],
        body: &str,
    ) -> Result<Response, ureq::Error> {
        let mut request = Request::builder().method(method).uri(url);
        for (name, value) in headers {
            request = request.header(*name, *value);
        }
        let mut response = self.netns.enter(|| match body {
            "" => self.pool.run(request.body(())?),
            _ => self.pool.run(request.body(body)?),
        })?;
        Ok(Response {
            status: response.status().as_u16(),
            content_type: response.body().mime_type().unwrap_or_default().to_owned(),
            body: response.body_mut().with_config().read_to_string()?,
        })
    }
}
