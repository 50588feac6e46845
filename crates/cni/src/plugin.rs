//! The plugin's commands. ADD and CHECK of the IPAM plugin are in [`ipam`].

use std::collections::BTreeMap;
use std::io::Read;
use std::path::Path;
use std::time::Duration;

use serde_json::{Value, json};

use crate::error::{Code, Error};
use crate::invocation::Invocation;
use crate::missed::MissedDels;
use crate::wire::{PLUGIN_TIMEOUT, Reply, Request};
use crate::{LATEST_VERSION, VERSIONS, client, ipam};

pub const COMMAND_VARIABLE: &str = "CNI_COMMAND";

const MAX_CONFIG: u64 = 16 << 20;
/// A stalled agent must not hold up the removal of pods for long.
const CLEAN_UP_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Debug, PartialEq)]
pub struct Outcome {
    pub success: bool,
    /// The result or the error goes to standard output.
    pub output: Option<Value>,
    /// A fault that was no reason to fail goes to standard error.
    pub warning: Option<String>,
}

/// Runs the command that the environment names, on the network configuration in `input`.
pub fn run(environment: &BTreeMap<String, String>, input: impl Read) -> Outcome {
    let (config, readable) = match read_config(input) {
        Ok(config) => (config, Ok(())),
        Err(error) => (Value::Null, Err(error)),
    };
    let call = Invocation { environment, config };
    let version = call.version().unwrap_or(LATEST_VERSION);
    let result = match environment.get(COMMAND_VARIABLE).map_or("", String::as_str) {
        "ADD" if call.is_ipam() => ipam::add(&call),
        "CHECK" if call.is_ipam() => ipam::check(&call),
        "ADD" => readable.and_then(|()| add(&call)),
        "CHECK" => readable.and_then(|()| check(&call)),
        "GC" => readable.and_then(|()| gc(&call)),
        "STATUS" => readable.and_then(|()| status(&call)),
        // A failure would keep the plugins before us from releasing the address.
        "DEL" => Ok(Outcome::success_despite(readable.and_then(|()| del(&call)))),
        "VERSION" => Ok(Outcome::with_output(
            json!({"cniVersion": version, "supportedVersions": VERSIONS}),
        )),
        other => Err(Code::InvalidEnvironment.error(format!(
            "{COMMAND_VARIABLE} is {other:?}, and not ADD, DEL, CHECK, GC, STATUS or VERSION"
        ))),
    };
    result.unwrap_or_else(|Error { code, message }| Outcome {
        success: false,
        ..Outcome::with_output(json!({"cniVersion": version, "code": code as u32, "msg": message}))
    })
}

impl Outcome {
    pub(crate) fn with_output(output: Value) -> Self {
        Self {
            success: true,
            output: Some(output),
            warning: None,
        }
    }

    pub(crate) fn success_despite(result: Result<(), Error>) -> Self {
        Self {
            success: true,
            output: None,
            warning: result.err().map(|error| error.message),
        }
    }

    fn unless_exempt(call: &Invocation<'_>, result: Result<(), Error>) -> Result<Self, Error> {
        match result {
            Err(error) if !call.is_exempt()? => Err(error),
            result => Ok(Self::success_despite(result)),
        }
    }
}

fn read_config(input: impl Read) -> Result<Value, Error> {
    let mut bytes = Vec::new();
    (input.take(MAX_CONFIG).read_to_end(&mut bytes))
        .map_err(|error| Code::Io.error(format!("cannot read standard input: {error}")))?;
    serde_json::from_slice(&bytes)
        .map(Value::Object)
        .map_err(|error| {
            Code::Undecodable.error(format!("the network configuration is not a JSON object: {error}"))
        })
}

fn add(call: &Invocation<'_>) -> Result<Outcome, Error> {
    call.require_version("0.3.0")?;
    let result = call.previous_result()?;
    let socket = call.socket()?;
    let bound = call.add().and_then(|add| {
        // A runtime may use a container's ID again, and the earlier DEL must not end this binding.
        MissedDels::beside(&socket).forget(&add.attachment);
        ask(&socket, Request::Add(add), PLUGIN_TIMEOUT, Code::TryAgainLater)
    });
    Ok(Outcome {
        output: Some(result.clone()),
        ..Outcome::unless_exempt(call, bound)?
    })
}

fn del(call: &Invocation<'_>) -> Result<(), Error> {
    let attachment = call.attachment()?;
    let socket = call.socket()?;
    let (request, missed) = if call.is_ipam() {
        (
            Request::Release {
                attachment: attachment.clone(),
            },
            MissedDels::of_leases(&socket),
        )
    } else {
        (
            Request::Del {
                attachment: attachment.clone(),
            },
            MissedDels::beside(&socket),
        )
    };
    ask(&socket, request, CLEAN_UP_TIMEOUT, Code::TryAgainLater).or_else(|Error { message, .. }| {
        (missed.record(&attachment))
            .map_err(|error| Code::Io.error(format!("{message}; the DEL cannot be left for it: {error}")))
    })
}

fn check(call: &Invocation<'_>) -> Result<Outcome, Error> {
    call.require_version("0.4.0")?;
    let socket = call.socket()?;
    let bound = call
        .check()
        .and_then(|request| ask(&socket, request, PLUGIN_TIMEOUT, Code::NotProtected));
    Outcome::unless_exempt(call, bound)
}

/// An agent that misses this finds out by itself which sandboxes are gone.
fn gc(call: &Invocation<'_>) -> Result<Outcome, Error> {
    call.require_version("1.1.0")?;
    let socket = call.socket()?;
    let send = |request| ask(&socket, request, CLEAN_UP_TIMEOUT, Code::TryAgainLater);
    Ok(Outcome::success_despite(call.gc()?.map_or(Ok(()), send)))
}

/// A failure makes the node NotReady: exempt pods cannot start either, and running ones leave their
/// Services and are evicted. So it fails only from boot until the first agent, whose socket stays.
fn status(call: &Invocation<'_>) -> Result<Outcome, Error> {
    call.require_version("1.1.0")?;
    let socket = call.socket()?;
    if (call.is_ipam() || call.exempt_namespaces()?.is_empty()) && !socket.exists() {
        let message = format!(
            "the fairlead agent has not started yet: there is no {}",
            socket.display()
        );
        return Err(Code::NotAvailable.error(message));
    }
    Ok(Outcome::success_despite(Ok(())))
}

fn ask(socket: &Path, request: Request, timeout: Duration, if_refused: Code) -> Result<(), Error> {
    match answer(socket, request, timeout, if_refused)? {
        Reply::Done => Ok(()),
        other => Err(unexpected(&other)),
    }
}

pub(crate) fn unexpected(reply: &Reply) -> Error {
    Code::TryAgainLater.error(format!(
        "the fairlead agent's answer does not fit the request: {reply:?}"
    ))
}

/// Sends a request, and returns any reply but a refusal.
pub(crate) fn answer(
    socket: &Path,
    request: Request,
    timeout: Duration,
    if_refused: Code,
) -> Result<Reply, Error> {
    match client::ask(socket, request, timeout) {
        Ok(Reply::Refused { reason }) => Err(if_refused.error(reason)),
        Ok(reply) => Ok(reply),
        Err(error) => Err(Code::TryAgainLater.error(format!(
            "cannot reach the fairlead agent at {}: {error}",
            socket.display()
        ))),
    }
}
