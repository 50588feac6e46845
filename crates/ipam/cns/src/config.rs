//! Reads CNS's own configuration file, so that one ConfigMap serves either program.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;
use std::{env, fs, io};

use fairlead_model::FieldError;
use serde_json::Value;
use serde_saphyr::DuplicateKeyPolicy;

use crate::conflist::Conflist;
use crate::go::{self, Fields};
use crate::{deletes, wireserver};

/// This environment variable, with any value, turns on `EnableCNIConflistGeneration`.
const CONFLIST_VARIABLE: &str = "CNS_ENABLE_CNI_CONFLIST_GENERATION";
const CONFIG_MAP_KEY: &str = "cns_config.json";
const MAX_SYNC_INTERVAL_MS: i64 = 3_600_000;

/// `EnableK8sDevicePlugin` is not listed: it does nothing without SwiftV2, and Azure sets it on other nodes
/// too.
const UNSUPPORTED_FEATURES: [(&str, &str); 6] = [
    ("EnableSwiftV2", "SwiftV2"),
    (
        "EnableSwiftV2PrefixAllocation",
        "SwiftV2 with a prefix on the NIC",
    ),
    ("EnableSwiftV1DualStack", "dual-stack multitenancy"),
    ("EnableHomeAZ", "reporting the home availability zone"),
    ("UseHTTPS", "the API over TLS"),
    ("UseMTLS", "the API over mutual TLS"),
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Config {
    pub manage_endpoint_state: bool,
    pub program_snat: bool,
    pub subnet_scarcity: bool,
    pub async_delete: bool,
    pub async_delete_path: PathBuf,
    pub conflist: Option<Conflist>,
    /// `None` unless the file names one.
    pub metrics_address: Option<SocketAddr>,
    /// `host[:port]`; `None` unless the file names one.
    pub wireserver: Option<String>,
    /// How often to ask the wireserver while a container's version is not yet programmed.
    pub sync_interval: Duration,
    pub ipv6_prefix_clamp: u8,
}

#[derive(Debug, thiserror::Error)]
#[error("{}: {problem}", path.display())]
pub struct ConfigError {
    pub path: PathBuf,
    pub problem: Problem,
}

#[derive(Debug, thiserror::Error)]
pub enum Problem {
    #[error("cannot be read: {0}")]
    Unreadable(io::Error),
    #[error("not JSON or YAML: {0}")]
    Syntax(Box<serde_saphyr::Error>),
    #[error("neither CNS's JSON object nor a ConfigMap")]
    UnknownFormat,
    #[error(transparent)]
    Invalid(#[from] FieldError),
    #[error("{setting} asks for {mode}, which fairlead lacks; keep Azure CNS on this node")]
    Unsupported { setting: String, mode: &'static str },
}

/// These defaults are for an agent that is given no file. A file has the defaults of CNS, with async delete
/// off.
impl Default for Config {
    fn default() -> Self {
        Self {
            manage_endpoint_state: false,
            program_snat: false,
            subnet_scarcity: false,
            async_delete: true,
            async_delete_path: deletes::DEFAULT_PATH.into(),
            conflist: None,
            metrics_address: None,
            wireserver: None,
            sync_interval: Duration::from_secs(1),
            ipv6_prefix_clamp: 120,
        }
    }
}

impl Config {
    /// Reads CNS's JSON file, or a ConfigMap manifest that holds one.
    pub fn read(path: impl AsRef<Path>) -> Result<Self, ConfigError> {
        let path = path.as_ref();
        fs::read_to_string(path)
            .map_err(Problem::Unreadable)
            .and_then(|text| Self::from_settings(settings(&text)?, env::var_os(CONFLIST_VARIABLE).is_some()))
            .map_err(|problem| ConfigError {
                path: path.into(),
                problem,
            })
    }

    fn from_settings(mut file: Fields, conflist_forced: bool) -> Result<Self, Problem> {
        reject_unsupported_modes(&mut file)?;
        let default = Self::default();
        let generate = file.take::<bool>("EnableCNIConflistGeneration")? || conflist_forced;
        Ok(Self {
            manage_endpoint_state: file.take("ManageEndpointState")?,
            program_snat: file.take("ProgramSNATIPTables")?,
            subnet_scarcity: file.take("EnableSubnetScarcity")?,
            async_delete: file.take("EnableAsyncPodDelete")?,
            async_delete_path: text(&mut file, "AsyncPodDeletePath", PathBuf::from_str)?
                .unwrap_or(default.async_delete_path),
            conflist: if generate {
                Some(conflist(&mut file)?)
            } else {
                None
            },
            metrics_address: text(&mut file, "MetricsBindAddress", bind_address)?,
            wireserver: text(&mut file, "WireserverIP", wireserver::check_address)?,
            sync_interval: number(&mut file, "SyncHostNCVersionIntervalMs", 1, MAX_SYNC_INTERVAL_MS)?
                .map_or(default.sync_interval, Duration::from_millis),
            ipv6_prefix_clamp: number(&mut file, "IPv6PrefixClamp", 120, 128)?
                .unwrap_or(default.ipv6_prefix_clamp),
        })
    }
}

/// YAML includes JSON, so one parser reads both forms of the file.
fn settings(text: &str) -> Result<Fields, Problem> {
    // As in Go, the last of two equal keys counts.
    let options =
        serde_saphyr::options! { duplicate_keys: DuplicateKeyPolicy::LastWins, with_snippet: false };
    let document: Value =
        serde_saphyr::from_str_with_options(text, options).map_err(|error| Problem::Syntax(error.into()))?;
    if !document.is_object() {
        return Err(Problem::UnknownFormat);
    }
    let mut document: Fields = go::decode(document)?;
    match document.take::<String>("kind")?.as_str() {
        "" => Ok(document),
        "ConfigMap" => {
            let data: BTreeMap<String, String> = document.take("data")?;
            let json = data.get(CONFIG_MAP_KEY);
            let json = json.ok_or_else(|| FieldError::new("data", format!("has no {CONFIG_MAP_KEY}")))?;
            Ok(go::parse(json.as_bytes()).map_err(|error| FieldError::new(CONFIG_MAP_KEY, error))?)
        }
        _ => Err(Problem::UnknownFormat),
    }
}

fn reject_unsupported_modes(file: &mut Fields) -> Result<(), Problem> {
    let unsupported = |setting: &str, mode| {
        Err(Problem::Unsupported {
            setting: setting.into(),
            mode,
        })
    };
    let pushed = "network containers that are pushed over REST";
    match file.take::<String>("ChannelMode")?.as_str() {
        "CRD" => {}
        "" => return unsupported("ChannelMode Direct, the default in place of CRD,", pushed),
        "Direct" => return unsupported("ChannelMode Direct", pushed),
        "Managed" => return unsupported("ChannelMode Managed", "polling a private endpoint"),
        "MultiTenantCRD" => return unsupported("ChannelMode MultiTenantCRD", "multitenancy"),
        "AzureHost" => return unsupported("ChannelMode AzureHost", "pod addresses from the node subnet"),
        other => return Err(FieldError::new("ChannelMode", format!("expected CRD, found {other:?}")).into()),
    }
    for (switch, mode) in UNSUPPORTED_FEATURES {
        if file.take(switch)? {
            return unsupported(switch, mode);
        }
    }
    Ok(())
}

fn conflist(file: &mut Fields) -> Result<Conflist, Problem> {
    fn required<T, E: Display>(file: &mut Fields, key: &str, parse: Parser<T, E>) -> Result<T, FieldError> {
        text(file, key, parse)?.ok_or_else(|| FieldError::new(key, "is needed to generate a conflist"))
    }
    if cfg!(windows) {
        // CNS generates none on Windows either, and a Linux conflist would break every new pod.
        let setting = "EnableCNIConflistGeneration".into();
        return Err(Problem::Unsupported {
            setting,
            mode: "a generated conflist on Windows",
        });
    }
    Ok(Conflist {
        scenario: required(file, "CNIConflistScenario", str::parse)?,
        path: required(file, "CNIConflistFilepath", PathBuf::from_str)?,
    })
}

type Parser<T, E> = fn(&str) -> Result<T, E>;

/// To Go, an empty string is one that is not set.
fn text<T, E: Display>(file: &mut Fields, key: &str, parse: Parser<T, E>) -> Result<Option<T>, FieldError> {
    let text: String = file.take(key)?;
    if text.is_empty() {
        return Ok(None);
    }
    parse(&text)
        .map(Some)
        .map_err(|cause| FieldError::new(key, cause))
}

/// To Go, 0 is a number that is not set.
fn number<T: TryFrom<i64>>(
    file: &mut Fields,
    key: &str,
    min: i64,
    max: i64,
) -> Result<Option<T>, FieldError> {
    match file.take::<i64>(key)? {
        0 => Ok(None),
        number if (min..=max).contains(&number) => Ok(number.try_into().ok()),
        number => Err(FieldError::new(
            key,
            format!("expected {min} to {max}, found {number}"),
        )),
    }
}

#[derive(Debug, thiserror::Error)]
#[error("expected :PORT or ADDRESS:PORT, found {0:?}")]
struct InvalidBindAddress(String);

fn bind_address(text: &str) -> Result<SocketAddr, InvalidBindAddress> {
    let on = |address: Ipv4Addr, port: &str| port.parse().ok().map(|port: u16| (address, port).into());
    match text.rsplit_once(':') {
        Some(("", port)) => on(Ipv4Addr::UNSPECIFIED, port),
        Some(("localhost", port)) => on(Ipv4Addr::LOCALHOST, port),
        _ => text.parse().ok(),
    }
    .ok_or_else(|| InvalidBindAddress(text.into()))
}
