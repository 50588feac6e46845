//! An ADD that meets a restart of the agent.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixListener;
use std::thread;

use serde_json::{Value, json};

use super::Call;
use crate::wire::{self, Reply};

/// The agent gives these replies in turn. `None` closes the connection, as its death does.
fn add_succeeds(replies: Vec<Option<Reply>>) -> bool {
    let dir = tempfile::tempdir().unwrap();
    let socket = dir.path().join("agent.sock");
    let listener = UnixListener::bind(&socket).unwrap();
    thread::spawn(move || {
        for reply in replies {
            let (mut stream, _) = listener.accept().unwrap();
            BufReader::new(&stream).read_line(&mut String::new()).unwrap();
            if let Some(reply) = reply {
                stream.write_all(&wire::encode(&reply).unwrap()).unwrap();
            }
        }
    });
    let call = Call::from_ptp(&socket)
        .with("type", json!("fairlead"))
        .with("ipam", Value::Null)
        .with("socket", json!(socket))
        .with("prevResult ips", json!([{"address": "198.18.0.5/24"}]));
    call.run("ADD").success
}

#[test]
fn only_an_agent_that_has_just_returned_is_asked_again_after_a_refusal() {
    let refused = Reply::Refused {
        reason: "the agent has not listed this node's pods yet".into(),
    };
    assert!(add_succeeds(vec![None, Some(refused.clone()), Some(Reply::Done)]));
    assert!(!add_succeeds(vec![Some(refused), Some(Reply::Done)]));
}
