use std::time::Duration;

use fairlead_cns::wireserver::{Wireserver, check_address};

use crate::fake::{http_ok, wireserver};

pub const INTERFACES: &str = r#"<?xml version="1.0"?><Interfaces>
  <Interface IsPrimary="false"><IPSubnet Prefix="203.0.113.0/24"><IPAddress Address="203.0.113.4" IsPrimary="true"/></IPSubnet></Interface>
  <Interface MacAddress="000D3A000001" IsPrimary="true"><IPSubnet Prefix="192.0.2.128/25">
    <IPAddress Address="192.0.2.140" IsPrimary="false"/><IPAddress Address="192.0.2.132" IsPrimary="true"/>
  </IPSubnet></Interface></Interfaces>"#;
pub const VERSIONS: &str = r#"{"httpStatusCode": "200", "NetworkContainers": [
  {"networkContainerId": "AB-1", "version": "3"}, {"networkContainerId": "cd", "version": "soon"}, null]}"#;

#[tokio::test]
async fn both_requests_match_those_of_cns() {
    let (client, server) = wireserver(http_ok(INTERFACES.as_bytes())).await;
    let host = client.host_interface().await.unwrap();
    assert_eq!(
        format!("{} {} {}", host.address, host.subnet, host.gateway),
        "192.0.2.132 192.0.2.128/25 192.0.2.129"
    );
    let start = "GET /machine/plugins?comp=nmagent&type=";
    assert!(
        server
            .await
            .unwrap()
            .starts_with(&format!("{start}getinterfaceinfov1 HTTP/1.1\r\nhost: 127.0.0.1:"))
    );

    let (client, server) = wireserver(http_ok(VERSIONS.as_bytes())).await;
    assert_eq!(client.versions().await.unwrap(), [("ab-1".into(), 3)].into());
    assert!(server.await.unwrap().starts_with(&format!(
        "{start}NetworkManagement%2Finterfaces%2Fapi-version%2F2 "
    )));
}

#[tokio::test]
async fn a_bad_answer_is_an_error_that_names_its_cause() {
    for (reply, cause) in [
        (
            b"HTTP/1.1 302 Found\r\nlocation: /elsewhere\r\ncontent-length: 0\r\n\r\n".to_vec(),
            "status 302",
        ),
        (http_ok(br#"{"httpStatusCode": "500"}"#), "status 500"),
        (http_ok(b"{}"), "httpStatusCode is missing"),
        (http_ok(b"<html>"), "not JSON"),
        (http_ok(&vec![b' '; 2 << 20]), "more than"),
        (b"nonsense\r\n\r\n".to_vec(), "broke off"),
    ] {
        let error = wireserver(reply)
            .await
            .0
            .versions()
            .await
            .unwrap_err()
            .to_string();
        assert!(error.contains(cause), "{error}");
    }
    for (reply, cause) in [
        (INTERFACES.replace("/25", "/32"), "no room for a gateway"),
        (INTERFACES.replace("/25", ""), "is not a subnet"),
        (INTERFACES.replace("true", "false"), "no primary interface"),
        ("<a>".repeat(50_000), "not XML"),
        ("<html/>".into(), "no primary interface"),
    ] {
        let error = wireserver(http_ok(reply.as_bytes()))
            .await
            .0
            .host_interface()
            .await
            .unwrap_err()
            .to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[tokio::test]
async fn a_byte_order_mark_capitals_and_unknown_elements_are_accepted() {
    let reply = INTERFACES
        .replace("true", "True")
        .replace("</IPSubnet>", "<Note/></IPSubnet>")
        .replace("</Interface>", "</Interface><Note/>")
        .replace("<IPAddress ", "<Note/><IPAddress ");
    let (client, _server) = wireserver(http_ok(format!("\u{feff}{reply}").as_bytes())).await;
    assert_eq!(
        client.host_interface().await.unwrap().address.to_string(),
        "192.0.2.132"
    );
}

#[tokio::test]
async fn a_refused_connection_is_named() {
    // The port is ours, and nothing listens on it.
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let client = Wireserver::new(socket.local_addr().unwrap().to_string());
    let error = client.versions().await.unwrap_err().to_string();
    assert!(
        error.contains("cannot be reached") && error.contains("refused"),
        "{error}"
    );
}

#[tokio::test]
async fn an_answer_that_stalls_times_out() {
    let (client, _server) = wireserver(b"HTTP/1.1 200 OK\r\ncontent-length: 9\r\n\r\n{".to_vec()).await;
    let error = client
        .with_timeout(Duration::from_millis(50))
        .versions()
        .await
        .unwrap_err();
    assert!(
        error.to_string().ends_with("gave no answer within 50ms"),
        "{error}"
    );
}

#[test]
fn an_address_is_a_host_and_perhaps_a_port() {
    for good in ["192.0.2.9", "localhost:8080", "[2001:db8::1]:80", "[2001:db8::1]"] {
        assert_eq!(check_address(good).as_deref(), Ok(good));
    }
    for bad in [
        "",
        ":80",
        "a:",
        "a:0",
        "a:65536",
        "a/b",
        "a@a",
        "http://a",
        "2001:db8::1",
        "a b",
    ] {
        assert!(check_address(bad).is_err(), "{bad}");
    }
}
