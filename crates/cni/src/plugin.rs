//! The plugin's commands. ADD and CHECK of the IPAM plugin are in [`ipam`].

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use fairlead_policy_controller::fallback;
use serde_json::{Value, json};

use crate::error::{Code, Error};
use crate::invocation::Invocation;
use crate::missed::MissedDels;
use crate::missed_adds::MissedAdds;
use crate::wire::{Add, PLUGIN_TIMEOUT, Reply, Request};
use crate::{CHART_PREFIX, LATEST_VERSION, VERSIONS, client, ipam};

pub const COMMAND_VARIABLE: &str = "CNI_COMMAND";

const MAX_CONFIG: u64 = 16 << 20;
/// A stalled agent must not hold up the removal of pods for long.
const CLEAN_UP_TIMEOUT: Duration = Duration::from_secs(2);
const RECONNECT_INTERVAL: Duration = Duration::from_millis(100);
const REFUSAL_RETRY_INTERVAL: Duration = Duration::from_secs(1);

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
    let outcome = match call.add() {
        Ok(add) => bind(call, &socket, &add).map_err(with_how_to_turn_off)?,
        Err(error) => Outcome::unless_exempt(call, Err(error))?,
    };
    Ok(Outcome {
        output: Some(result.clone()),
        ..outcome
    })
}

/// The kubelet shows the message as an Event of the pod that is held.
fn with_how_to_turn_off(error: Error) -> Error {
    error.code.error(format!(
        "{error}. To let pods start before their rules are in force, turn the plugin off with --install-cni=false \
         (the chart's {CHART_PREFIX}cni.enabled=false)"
    ))
}

/// Succeeds if the pod may start, with a warning if the agent has not bound its addresses.
fn bind(call: &Invocation<'_>, socket: &Path, add: &Add) -> Result<Outcome, Error> {
    let is_exempt = call.is_exempt()?;
    let wait = if is_exempt { Duration::ZERO } else { call.wait()? };
    // A runtime may use a container's ID or an address again, and no earlier call may undo this one.
    MissedDels::beside(socket).forget(&add.attachment);
    let missed = MissedAdds::beside(socket);
    missed.forget_owners(&add.addresses);

    let reply = wait_for_agent(socket, &Request::Add(add.clone()), wait);
    let is_agent_down = reply.is_err();
    let Err(mut error) = reply.and_then(|reply| require_done(reply, Code::TryAgainLater)) else {
        return Ok(Outcome::success_despite(Ok(())));
    };
    if !is_exempt {
        // An agent that runs knows better than its saved state does.
        let state_dir = call
            .field::<Option<PathBuf>>("stateDir")?
            .filter(|_| is_agent_down);
        let Some(state_dir) = state_dir else {
            return Err(error);
        };
        fallback::check(&state_dir, socket, &add.pod.namespace, &add.addresses)
            .map_err(|reason| error.code.error(format!("{error}; {reason}")))?;
    }
    if let Err(cause) = missed.record(add) {
        error.message = format!("{error}; the ADD cannot be left for it: {cause}");
    }
    Ok(Outcome::success_despite(Err(error)))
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
        MissedAdds::beside(&socket).forget(&attachment);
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
    // CRI-O checks each new sandbox, and would tear down one that was let through without the agent.
    if call
        .attachment()
        .is_ok_and(|attachment| MissedAdds::beside(&socket).contains(&attachment))
    {
        return Ok(Outcome::success_despite(Ok(())));
    }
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
    require_done(answer(socket, request, timeout, if_refused)?, if_refused)
}

fn require_done(reply: Reply, if_refused: Code) -> Result<(), Error> {
    match unless_refused(reply, if_refused)? {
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
    let reply = client::ask(socket, request, timeout).map_err(|error| unreachable(socket, &error))?;
    unless_refused(reply, if_refused)
}

/// Repeats a request until an agent replies, or `wait` is over.
pub(crate) fn wait_for_agent(socket: &Path, request: &Request, wait: Duration) -> Result<Reply, Error> {
    let deadline = Instant::now() + wait;
    let mut was_down = false;
    loop {
        // An agent that returns at the last moment still gets its usual time to answer.
        let timeout = deadline
            .saturating_duration_since(Instant::now())
            .max(request.timeout());
        match client::ask(socket, request.clone(), timeout) {
            Err(_) if Instant::now() < deadline => {
                was_down = true;
                thread::sleep(RECONNECT_INTERVAL);
            }
            // An agent listens before it has read the cluster, which can take longer than it holds a request.
            Ok(Reply::Refused { .. }) if was_down && Instant::now() < deadline => {
                thread::sleep(REFUSAL_RETRY_INTERVAL);
            }
            reply => return reply.map_err(|error| unreachable(socket, &error)),
        }
    }
}

pub(crate) fn unless_refused(reply: Reply, code: Code) -> Result<Reply, Error> {
    match reply {
        Reply::Refused { reason } => Err(code.error(reason)),
        reply => Ok(reply),
    }
}

fn unreachable(socket: &Path, error: &io::Error) -> Error {
    Code::TryAgainLater.error(format!(
        "cannot reach the fairlead agent at {}: {error}",
        socket.display()
    ))
}
