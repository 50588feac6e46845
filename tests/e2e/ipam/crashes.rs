//! Races, kills and a full disk.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::time::Duration;
use std::{fs, thread};

use fairlead_testkit::{AgentSpec, TIMEOUT, require, wait_until};
use serde_json::Value;

use super::fixture::*;

/// Returns each IP address with its container, from our state file and from Azure's.
fn on_disk(fixture: &Fixture) -> [BTreeMap<String, String>; 2] {
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let ours = fixture.read("state/ipam.json");
    let azures = fixture.read("azure/azure-endpoints.json");
    let owners = ours["state"]["owners"].as_array().unwrap().iter();
    let records = azures["Endpoints"].as_object().unwrap().iter();
    [
        owners
            .map(|owner| (text(&owner["addresses"][0]), text(&owner["container"])))
            .collect(),
        records
            .map(|(id, record)| {
                (
                    text(
                        &record["IfnameToIPMap"]
                            .as_object()
                            .unwrap()
                            .values()
                            .next()
                            .unwrap()["IPv4"][0]["IP"],
                    ),
                    id.clone(),
                )
            })
            .collect(),
    ]
}

#[test]
fn a_release_that_crosses_its_request_leaves_memory_and_disk_agreeing() {
    let fixture = require!(Fixture::new(5..=24)).managing_endpoints();
    let agent = fixture.start();
    for round in 0..100 {
        let container = format!("c{}", round % 10);
        thread::scope(|scope| {
            scope.spawn(|| fixture.try_request(&container, "web").unwrap());
            scope.spawn(|| fixture.release(&container));
        });
        // An unanswered request is undone in a step of its own, which any later change follows.
        fixture.release("unknown");
        assert_eq!(on_disk(&fixture), [fixture.owners(), fixture.owners()]);
    }
    let held = fixture.owners().len();
    assert_eq!(fixture.drain().len(), 20 - held);
    let owners = fixture.owners();
    agent.kill();
    let _agent = fixture.start();
    assert_eq!(fixture.owners(), owners);
}

#[test]
fn two_hundred_kills_amid_requests_and_releases_give_no_address_twice_and_lose_none() {
    const CLIENTS: u32 = 4;
    let fixture = require!(Fixture::new(5..=20)).managing_endpoints();
    // Each acknowledged address, with its container, until its release is sent.
    let acknowledged = Mutex::new(BTreeMap::new());
    let answers = AtomicU32::new(0);
    let interrupted = AtomicU32::new(0);
    let is_over = AtomicBool::new(false);
    let client = |number: u32| {
        let mut held = Vec::new();
        for index in (0..1_000_000).take_while(|_| !is_over.load(Relaxed)) {
            let container = format!("c{number}x{index}");
            // As a runtime does, it follows a failed ADD with a DEL, and repeats that until it works.
            let unwanted = match fixture.try_request(&container, "web") {
                Some(Ok(addresses)) => {
                    let earlier = acknowledged
                        .lock()
                        .unwrap()
                        .insert(addresses[0].clone(), container.clone());
                    assert_eq!(earlier, None, "{} was given to {container} too", addresses[0]);
                    answers.fetch_add(1, Relaxed);
                    held.push(container);
                    if held.len() > 3 {
                        Some(held.remove(0))
                    } else {
                        None
                    }
                }
                _ => {
                    interrupted.fetch_add(1, Relaxed);
                    Some(container)
                }
            };
            let Some(container) = unwanted else { continue };
            acknowledged
                .lock()
                .unwrap()
                .retain(|_, holder| *holder != container);
            wait_until("a release", TIMEOUT, || {
                fixture.try_release(&container) == Some(true)
            });
        }
    };
    let _agent = thread::scope(|scope| {
        let clients: Vec<_> = (0..CLIENTS)
            .map(|number| scope.spawn(move || client(number)))
            .collect();
        for kill in 0..=200 {
            let before = answers.load(Relaxed);
            let promised = acknowledged.lock().unwrap().clone();
            let agent = fixture.launch();
            // Each client may still count one answer of the killed agent, so only more than that shows that
            // the new agent listens.
            wait_until("the agent to serve", TIMEOUT, || {
                answers.load(Relaxed) > before + CLIENTS || clients.iter().any(|client| client.is_finished())
            });
            let owners = fixture.owners();
            let still_held = acknowledged.lock().unwrap().clone();
            for (address, container) in promised
                .iter()
                .filter(|(address, holder)| still_held.get(*address) == Some(holder))
            {
                assert_eq!(owners.get(address), Some(container), "lost at kill {kill}");
            }
            if kill == 200 {
                is_over.store(true, Relaxed);
                return agent;
            }
            thread::sleep(Duration::from_micros(kill * 7919 % 10_000));
            agent.kill();
        }
        unreachable!("the last agent is returned")
    });
    let acknowledged = acknowledged.into_inner().unwrap();
    assert_eq!(on_disk(&fixture), [acknowledged.clone(), acknowledged]);
    eprintln!("{answers:?} requests were answered, and {interrupted:?} were not");
    assert!(
        interrupted.into_inner() >= 100,
        "the kills must come amid requests"
    );
}

/// Returns every file that takes up room, open: the agent's come and go, and would leave some for a moment.
fn fill(disk: &Path, size: u64) -> BTreeMap<u64, File> {
    let mut filler = File::create(disk.join("filler")).unwrap();
    let mut held = BTreeMap::new();
    wait_until("a full disk", TIMEOUT, || {
        _ = filler.write_all(&vec![0; size as usize]);
        let files = fs::read_dir(disk)
            .unwrap()
            .filter_map(|entry| File::open(entry.ok()?.path()).ok());
        held.extend(files.map(|file| (file.metadata().unwrap().ino(), file)));
        held.values()
            .map(|file| file.metadata().unwrap().blocks() * 512)
            .sum::<u64>()
            >= size
    });
    held
}

#[test]
fn a_full_disk_refuses_the_request_and_loses_nothing() {
    for dir in ["state", "azure"] {
        let mut fixture = require!(Fixture::new(5..=7)).managing_endpoints();
        let small = fixture.path(dir);
        fs::create_dir_all(&small).unwrap();
        let mut on_small_disk = Command::new("unshare");
        let script = r#"mount -t tmpfs -o size=256k small "$0" && exec "$@""#;
        on_small_disk
            .args(["--mount", "sh", "-c", script])
            .arg(&small)
            .arg(FAIRLEAD);
        fixture.spec = (AgentSpec::from_command(fixture.netns(), &on_small_disk).roles("ipam"))
            .flag("--cni-socket", fixture.spec.cni_socket())
            .flag("--cns-config", fixture.path("cns_config.json"));
        let agent = fixture.start();
        assert_eq!(fixture.request("c1", "web"), ip(5));

        let disk = PathBuf::from(format!("/proc/{}/root{}", agent.pid(), small.display()));
        let held = fill(&disk, 256 << 10);
        let refusal = fixture.request_error("c2", "db");
        assert!(
            refusal.contains("cannot be saved") && refusal.contains("No space left"),
            "{refusal}"
        );
        assert_eq!((fixture.request("c1", "web"), fixture.owners().len()), (ip(5), 1));
        // The kubelet must be able to end pods, which frees the disk.
        fixture.release("c1");
        assert_eq!(fixture.owners().len(), 1);

        drop(held);
        fs::remove_file(disk.join("filler")).unwrap();
        assert_eq!(fixture.drain(), ips([6, 7]));
    }
}
