//! Finding the API server by name, as on AKS.

use std::fs;
use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::process::Command;

use fairlead_testkit::{Netns, Process, TIMEOUT, repo_root, require, run, run_with_input, tool, wait_until};
use serde_json::json;
use tempfile::TempDir;

use super::archive::Image;

const RESOLVER: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 53);
const IN_HOSTS: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
const IN_DNS: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 2);

pub fn assert_fairlead_finds_an_api_server_by_name(image: &Image, netns: &Netns) {
    for address in [RESOLVER, IN_HOSTS, IN_DNS] {
        netns.run(&format!("ip addr add {address} dev lo"));
    }
    fs::write(image.path("etc/hosts"), format!("{IN_HOSTS} hosts.test\n")).unwrap();
    fs::write(image.path("etc/resolv.conf"), format!("nameserver {RESOLVER}\n")).unwrap();
    let certificate =
        "req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=test -keyout ca.key";
    run(Command::new("openssl")
        .current_dir(image.path(""))
        .args(certificate.split(' '))
        .args(["-out", "ca.crt"]));
    let resolver = netns.enter(|| UdpSocket::bind((RESOLVER, 53))).unwrap();
    resolver.set_nonblocking(true).unwrap();

    for (name, address) in [("hosts.test", IN_HOSTS), ("dns.test", IN_DNS)] {
        let server = netns.enter(|| TcpListener::bind((address, 6443))).unwrap();
        server.set_nonblocking(true).unwrap();
        let kubeconfig = json!({
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test"}}],
            "clusters": [{
                "name": "test",
                "cluster": {"server": format!("https://{name}:6443"), "certificate-authority": "/ca.crt"},
            }],
        });
        fs::write(image.path("kubeconfig"), kubeconfig.to_string()).unwrap();
        let mut command = image.command(netns, image.entrypoint());
        let _client = Process::spawn("fairlead", command.args(["check", "--kubeconfig", "/kubeconfig"]));
        wait_until(&format!("a connection to {name}"), TIMEOUT, || {
            answer_a_query(&resolver);
            server.accept().is_ok()
        });
    }
}

/// Every name has the one IPv4 address, and no other record.
fn answer_a_query(resolver: &UdpSocket) {
    const TYPE_A_CLASS_IN: [u8; 4] = [0, 1, 0, 1];
    let mut query = [0; 512];
    let Ok((length, client)) = resolver.recv_from(&mut query) else {
        return;
    };
    let mut reply = query[..length].to_vec();
    reply[2..4].copy_from_slice(&[0x81, 0x80]);
    if reply.ends_with(&TYPE_A_CLASS_IN) {
        reply[7] = 1;
        let name_in_question = [0xc0, 12];
        let lifetime_and_length = [0, 0, 0, 1, 0, 4];
        reply.extend(
            [
                &name_in_question[..],
                &TYPE_A_CLASS_IN,
                &lifetime_and_length,
                &IN_DNS.octets(),
            ]
            .concat(),
        );
    }
    resolver.send_to(&reply, client).unwrap();
}

/// A small program stands for fairlead, whose static build takes minutes.
#[test]
fn a_static_binary_ignores_the_modules_in_nsswitch_conf() {
    let netns = require!(Netns::new("static"));
    let root = TempDir::new().unwrap();
    fs::create_dir(root.path().join("etc")).unwrap();
    fs::write(root.path().join("etc/hosts"), format!("{IN_HOSTS} hosts.test\n")).unwrap();
    fs::write(root.path().join("etc/nsswitch.conf"), "hosts: mdns4_minimal\n").unwrap();

    const MAIN: &str = r#"fn main() {
        print!("{:?}", std::net::ToSocketAddrs::to_socket_addrs("hosts.test:1").ok().and_then(|mut all| all.next()));
    }"#;
    let module = format!(
        "#[path = {:?}] mod static_glibc;",
        repo_root().join("src/static_glibc.rs")
    );
    for (module, found) in [("", "None".to_owned()), (&module, format!("Some({IN_HOSTS}:1)"))] {
        let mut rustc = Command::new(require!(tool("rustc")));
        rustc
            .args(["-", "--edition=2024", "-Ctarget-feature=+crt-static", "-o"])
            .arg(root.path().join("probe"));
        run_with_input(&mut rustc, &format!("{module} {MAIN}"));
        assert_eq!(run(netns.command("chroot").arg(root.path()).arg("/probe")), found);
    }
}
