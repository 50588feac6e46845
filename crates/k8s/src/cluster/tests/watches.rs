use fairlead_model::{Change, Delta};
use serde_json::json;

use super::server::*;
use crate::cluster::resources::local_pods;

/// The pod `a` is in the first list and in no later one. The first watch gets `first_watch`.
fn server(first_watch: impl Fn() -> Answer + Send + 'static) -> Server {
    Server::start(move |request, earlier| match request {
        _ if request.is_watch() && !earlier.iter().any(Request::is_watch) => first_watch(),
        _ if request.is_watch() => Answer::Watch(String::new()),
        _ if earlier.iter().any(Request::is_page) => page(8, [], ""),
        _ => page(7, [pod("a", 7)], ""),
    })
}

#[test]
fn an_event_that_cannot_be_read_is_made_up_for_by_a_relist() {
    let nameless = event("DELETED", &json!({"metadata": 7}));
    for line in [
        nameless,
        "{\"type\":\"DELETED\",\"object\":{\n".into(),
        event("ERASED", &pod("a", 8)),
        "<html>\n".into(),
    ] {
        let events = line.clone() + &event("ADDED", &pod("b", 9));
        let server = server(move || Answer::Watch(events.clone()));
        let collected = server.follow(&local_pods(&server.client, "n1"), 2);
        assert_eq!(listed_pods(&collected.changes[1]), [""; 0], "{line}");
        assert_eq!(collected.failures.len(), 1, "{line}");
    }
}

#[test]
fn a_watch_that_cannot_resume_is_followed_by_a_relist() {
    let too_new = || {
        let causes = json!([{"reason": "ResourceVersionTooLarge"}]);
        Answer::Watch(event(
            "ERROR",
            &json!({"code": 504, "details": {"causes": causes}}),
        ))
    };
    let bookmark_without_version = || {
        let bookmark = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"resourceVersion": ""}});
        Answer::Body(event("BOOKMARK", &bookmark).into())
    };
    for first_watch in [|| Answer::Status(410), too_new, bookmark_without_version] {
        let server = server(first_watch);
        let collected = server.follow(&local_pods(&server.client, "n1"), 2);
        assert_eq!(listed_pods(&collected.changes[1]), [""; 0]);
    }
}

#[test]
fn a_watch_resumes_after_a_failure_with_no_relist_and_says_so() {
    let server = server(|| Answer::Status(503));
    let collected = server.follow(&local_pods(&server.client, "n1"), 2);
    assert_eq!(collected.changes[1], None);
    assert_eq!(collected.failures, ["the API server answered 503: refused"]);
    assert_eq!(server.requests(Request::is_page).len(), 1);
}

/// The first watch takes us to version 20, and ends. From then on, the cache and etcd are as given.
fn reconnecting(cache: u64, etcd: u64, fails_once: bool) -> Option<Change> {
    let server = Server::start(move |request, earlier| {
        let watches = earlier.iter().filter(|request| request.is_watch()).count();
        match request {
            _ if request.is_watch() && watches == 0 => Answer::Body(event("ADDED", &pod("a", 20)).into()),
            _ if request.is_watch() => Answer::Watch(event("ADDED", &pod("resumed", 21))),
            _ if watches == 0 => page(7, [], ""),
            _ if fails_once && earlier.last().is_some_and(Request::is_watch) => Answer::Status(503),
            _ if request.is_from_cache() => page(cache, [], ""),
            _ => page(etcd, [pod("restored", 1)], ""),
        }
    });
    server
        .follow(&local_pods(&server.client, "n1"), 3)
        .changes
        .remove(2)
}

#[test]
fn a_server_that_has_gone_back_is_listed_again_and_one_that_lags_is_not() {
    assert_eq!(listed_pods(&reconnecting(10, 12, false)), ["restored"]);
    assert_eq!(listed_pods(&reconnecting(10, 25, true)), ["restored"]);
    for resumed in [reconnecting(10, 25, false), reconnecting(20, 25, true)] {
        assert!(
            matches!(resumed, Some(Change::LocalPods(Delta::Put(_)))),
            "{resumed:?}"
        );
    }
}

#[test]
fn a_server_that_ends_every_watch_at_once_is_not_flooded() {
    let server = Server::start(|request, _| match request.is_watch() {
        true => Answer::Body(event("ADDED", &pod("a", 7)).into()),
        false => page(7, [], ""),
    });
    server.follow(&local_pods(&server.client, "n1"), 4);
    let watches = server.requests(Request::is_watch);
    assert!((watches[2].time - watches[0].time).as_secs() >= 1);
}
