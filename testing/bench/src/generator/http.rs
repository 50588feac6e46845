//! The generator's side of one connection. It is plain blocking code, so that its own cost stays small
//! in a build without optimisation.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpStream;

use super::Shared;
use super::store::{Page, Selection};
use crate::load::Kind;

pub fn serve(connection: &TcpStream, shared: &Shared) -> io::Result<()> {
    connection.set_nodelay(true)?;
    let mut requests = BufReader::new(connection);
    while let Some(target) = read_request(&mut requests)? {
        let (path, query) = target.split_once('?').unwrap_or((&target, ""));
        let query: BTreeMap<_, _> = query.split('&').filter_map(|pair| pair.split_once('=')).collect();
        let parameter = |name| {
            query
                .get(name)
                .map(|value| percent_decoded(value))
                .unwrap_or_default()
        };
        let kind = Kind::ALL
            .into_iter()
            .find(|kind| path.rsplit('/').next() == Some(kind.path().1));
        // Label selectors are ignored, since the agent has one only for a namespace that no load has.
        let namespace = path
            .split_once("/namespaces/")
            .and_then(|(_, rest)| rest.split_once('/'));
        let in_namespace = namespace.filter(|_| kind == Some(Kind::Pod));
        let fields = in_namespace.map(|(name, _)| format!("metadata.namespace={name},"));
        let fields = fields.unwrap_or_default() + &parameter("fieldSelector");
        let selection = kind.and_then(|kind| Selection::new(kind, &fields));
        match selection.filter(|_| path.starts_with("GET ")) {
            None => match single(path, shared) {
                Some(body) => reply(connection, "200 OK", &body)?,
                None => reply(connection, "404 Not Found", &status(404, "NotFound"))?,
            },
            // As the real server answers, after which a client asks for pages.
            Some(_) if parameter("sendInitialEvents") == "true" => {
                reply(connection, "422 Unprocessable Entity", &status(422, "Invalid"))?;
            }
            Some(selection) if parameter("watch") == "true" => {
                return watch(
                    connection,
                    shared,
                    &selection,
                    parameter("resourceVersion").parse().ok(),
                );
            }
            Some(selection) => {
                let limit = parameter("limit").parse().unwrap_or(usize::MAX);
                let page = shared.store().page(&selection, &parameter("continue"), limit);
                reply(connection, "200 OK", &list(selection.kind, &page))?;
            }
        }
    }
    Ok(())
}

/// The method and the target, or `None` at the connection's end.
fn read_request(requests: &mut impl BufRead) -> io::Result<Option<String>> {
    let lines = requests
        .by_ref()
        .lines()
        .take_while(|line| !line.as_ref().is_ok_and(String::is_empty));
    let head = lines.collect::<io::Result<Vec<_>>>()?;
    let length = |line: &String| line.to_lowercase().strip_prefix("content-length: ")?.parse().ok();
    io::copy(
        &mut requests.take(head.iter().find_map(length).unwrap_or(0)),
        &mut io::sink(),
    )?;
    Ok(head
        .first()
        .and_then(|line| line.rsplit_once(' '))
        .map(|(request, _version)| request.to_owned()))
}

/// What peers ask for beside lists.
fn single(request: &str, shared: &Shared) -> Option<String> {
    if request == "GET /version" {
        return Some(r#"{"major":"1","minor":"34","gitVersion":"v1.34.0"}"#.into());
    }
    Some(
        shared
            .store()
            .node(request.strip_prefix("GET /api/v1/nodes/")?)?
            .json
            .clone(),
    )
}

fn list(
    kind: Kind,
    Page {
        objects,
        version,
        continue_after,
    }: &Page,
) -> String {
    let items: Vec<_> = objects.iter().map(|object| object.json.as_str()).collect();
    let metadata = format!(r#"{{"resourceVersion":"{version}","continue":"{continue_after}"}}"#);
    let group = kind
        .path()
        .0
        .trim_start_matches("/apis/")
        .trim_start_matches("/api/");
    let kind = kind.name();
    let items = items.join(",");
    format!(r#"{{"kind":"{kind}List","apiVersion":"{group}","metadata":{metadata},"items":[{items}]}}"#)
}

fn reply(mut connection: &TcpStream, status: &str, body: &str) -> io::Result<()> {
    let head = format!(
        "HTTP/1.1 {status}\r\nContent-Type: application/json\r\nContent-Length: {}\r\n\r\n",
        body.len()
    );
    connection.write_all(head.as_bytes())?;
    connection.write_all(body.as_bytes())
}

fn watch(
    mut connection: &TcpStream,
    shared: &Shared,
    selection: &Selection,
    from: Option<u64>,
) -> io::Result<()> {
    let mut seen = from.unwrap_or_else(|| shared.store().version);
    connection
        .write_all(b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nConnection: close\r\n\r\n")?;
    let line = |verb: &str, object: &str| format!("{{\"type\":\"{verb}\",\"object\":{object}}}\n");
    loop {
        let store = shared
            .changed
            .wait_while(shared.store(), |store| store.version == seen);
        let store = store.expect("no other request has failed");
        let events = store.events_after(seen, selection);
        seen = store.version;
        drop(store);
        let Some(events) = events else {
            return connection.write_all(line("ERROR", &status(410, "Expired")).as_bytes());
        };
        for event in events {
            connection.write_all(line(event.verb, &event.object.json).as_bytes())?;
        }
    }
}

fn status(code: u16, reason: &str) -> String {
    serde_json::json!({"kind": "Status", "apiVersion": "v1", "metadata": {}, "status": "Failure",
        "message": reason, "reason": reason, "code": code})
    .to_string()
}

fn percent_decoded(text: &str) -> String {
    let mut parts = text.split('%');
    let plain = parts.next().unwrap_or_default().to_owned();
    parts.fold(plain, |decoded, part| {
        let (digits, rest) = part.split_at_checked(2).unwrap_or_default();
        format!(
            "{decoded}{}{rest}",
            char::from(u8::from_str_radix(digits, 16).unwrap_or(b'?'))
        )
    })
}
