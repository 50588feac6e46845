//! CNS's own configuration file, so that one ConfigMap serves either program.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs, io};

use fairlead_model::FieldError;
use serde_json::Value;

use crate::conflist::Conflist;
use crate::go::{self, Fields};
use crate::{deletes, wireserver};

/// Set to any value, this stands for `EnableCNIConflistGeneration`.
const CONFLIST_VARIABLE: &str = "CNS_ENABLE_CNI_CONFLIST_GENERATION";
const CONFIG_MAP_KEY: &str = "cns_config.json";
const MAX_SYNC_INTERVAL_MS: i64 = 3_600_000;

/// `EnableK8sDevicePlugin` is absent: it does nothing without SwiftV2, and Azure sets it without.
const LACKING_SWITCHES: [(&str, &str); 6] = [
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
    #[error("{0}")]
    Malformed(String),
    #[error(transparent)]
    Invalid(#[from] FieldError),
    #[error("{setting} asks for {mode}, which fairlead lacks; keep Azure CNS on this node")]
    Unsupported { setting: String, mode: &'static str },
}

/// For an agent that is given no file. A file's own defaults are CNS's, with async delete off.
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
        refuse_lacking_modes(&mut file)?;
        let default = Self::default();
        let generate = file.take::<bool>("EnableCNIConflistGeneration")? || conflist_forced;
        Ok(Self {
            manage_endpoint_state: file.take("ManageEndpointState")?,
            program_snat: file.take("ProgramSNATIPTables")?,
            subnet_scarcity: file.take("EnableSubnetScarcity")?,
            async_delete: file.take("EnableAsyncPodDelete")?,
            async_delete_path: text(&mut file, "AsyncPodDeletePath", |path| Ok(path.into()))?
                .unwrap_or(default.async_delete_path),
            conflist: generate.then(|| conflist(&mut file)).transpose()?,
            metrics_address: text(&mut file, "MetricsBindAddress", bind_address)?,
            wireserver: text(&mut file, "WireserverIP", wireserver::check_address)?,
            sync_interval: number(&mut file, "SyncHostNCVersionIntervalMs", 1, MAX_SYNC_INTERVAL_MS)?
                .map_or(default.sync_interval, Duration::from_millis),
            ipv6_prefix_clamp: number(&mut file, "IPv6PrefixClamp", 120, 128)?
                .unwrap_or(default.ipv6_prefix_clamp),
        })
    }
}

fn settings(text: &str) -> Result<Fields, Problem> {
    let text = text.trim_start_matches('\u{feff}');
    let is_json = text.trim_start().starts_with('{');
    let document = if is_json {
        go::parse(text.as_bytes()).map_err(|error| error.to_string())
    } else {
        let value = serde_saphyr::from_str::<Value>(text);
        let value = value.map_err(|error| format!("neither a JSON object nor a ConfigMap: {error}"));
        value.map(|value| go::decode(value).unwrap_or_default())
    };
    let mut document: Fields = document.map_err(Problem::Malformed)?;
    match document.take::<String>("kind")?.as_str() {
        "" if is_json => Ok(document),
        "ConfigMap" => {
            let data: BTreeMap<String, String> = document.take("data")?;
            let json = data.get(CONFIG_MAP_KEY);
            let json = json.ok_or_else(|| FieldError::new("data", format!("has no {CONFIG_MAP_KEY}")))?;
            Ok(go::parse(json.as_bytes()).map_err(|error| FieldError::new(CONFIG_MAP_KEY, error))?)
        }
        _ => Err(Problem::Malformed(
            "neither CNS's JSON object nor a ConfigMap".into(),
        )),
    }
}

fn refuse_lacking_modes(file: &mut Fields) -> Result<(), Problem> {
    let lacking = |setting: &str, mode| {
        Err(Problem::Unsupported {
            setting: setting.into(),
            mode,
        })
    };
    let pushed = "network containers that are pushed over REST";
    match file.take::<String>("ChannelMode")?.as_str() {
        "CRD" => {}
        "" => return lacking("ChannelMode Direct, the default in place of CRD,", pushed),
        "Direct" => return lacking("ChannelMode Direct", pushed),
        "Managed" => return lacking("ChannelMode Managed", "polling a private endpoint"),
        "MultiTenantCRD" => return lacking("ChannelMode MultiTenantCRD", "multitenancy"),
        "AzureHost" => return lacking("ChannelMode AzureHost", "pod addresses from the node subnet"),
        other => return Err(FieldError::new("ChannelMode", format!("expected CRD, found {other:?}")).into()),
    }
    for (switch, mode) in LACKING_SWITCHES {
        if file.take(switch)? {
            return lacking(switch, mode);
        }
    }
    Ok(())
}

fn conflist(file: &mut Fields) -> Result<Conflist, Problem> {
    fn required<T>(file: &mut Fields, key: &str, parse: Parser<T>) -> Result<T, FieldError> {
        text(file, key, parse)?.ok_or_else(|| FieldError::new(key, "is needed to generate a conflist"))
    }
    if cfg!(windows) {
        // Nor does CNS make one there; a Linux conflist would break every new pod.
        let setting = "EnableCNIConflistGeneration".into();
        return Err(Problem::Unsupported {
            setting,
            mode: "a generated conflist on Windows",
        });
    }
    Ok(Conflist {
        scenario: required(file, "CNIConflistScenario", str::parse)?,
        path: required(file, "CNIConflistFilepath", |path| Ok(path.into()))?,
    })
}

type Parser<T> = fn(&str) -> Result<T, String>;

/// To Go, an empty string is one that is not set.
fn text<T>(file: &mut Fields, key: &str, parse: Parser<T>) -> Result<Option<T>, FieldError> {
    let text: String = file.take(key)?;
    (!text.is_empty())
        .then(|| parse(&text))
        .transpose()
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

fn bind_address(text: &str) -> Result<SocketAddr, String> {
    let on = |address: Ipv4Addr, port: &str| port.parse().ok().map(|port: u16| (address, port).into());
    match text.rsplit_once(':') {
        Some(("", port)) => on(Ipv4Addr::UNSPECIFIED, port),
        Some(("localhost", port)) => on(Ipv4Addr::LOCALHOST, port),
        _ => text.parse().ok(),
    }
    .ok_or_else(|| format!("expected :PORT or ADDRESS:PORT, found {text:?}"))
}
