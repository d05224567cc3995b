//! Tests of connecting to a real API server through a proxy, and of bypassing the proxy.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::mpsc::{self, Receiver};
use std::{fs, thread};

use nodeplug_testkit::Process;
use nodeplug_testkit::isolation::in_lab;
use nodeplug_testkit::lab::{self, NODE};
use serde_json::{Value, json};

use crate::fixture::{CommandOutput, Root};

const API_SERVER: &str = "127.0.0.1:6443";
/// The lab's own address, which the API server's certificate also covers. A loopback address would
/// never be proxied. Nothing listens here unless a test does.
const NON_LOOPBACK_SERVER: &str = "192.0.2.1:6443";

/// Starts a proxy that tunnels every `CONNECT` to the API server. Returns its address and the
/// requests that it receives.
fn start_proxy() -> (String, Receiver<String>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let (sender, requests) = mpsc::channel();
    thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let lines = BufReader::new(&client).lines().map_while(Result::ok);
            let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let _ = sender.send(head.join("\n"));
            client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").unwrap();
            relay_to_api_server(client);
        }
    });
    (address, requests)
}

fn relay_to_api_server(client: TcpStream) {
    let server = TcpStream::connect(API_SERVER).unwrap();
    for (from, to) in [(&client, &server), (&server, &client)] {
        let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
        thread::spawn(move || {
            let _ = io::copy(&mut from, &mut to);
            let _ = to.shutdown(Shutdown::Write);
        });
    }
}

/// Writes an administrator's kubeconfig with [`NON_LOOPBACK_SERVER`] and the settings in `cluster`,
/// and returns the `--kubeconfig` flag for it.
fn kubeconfig_flag(root: &Root, mut cluster: Value) -> String {
    cluster["server"] = json!(format!("https://{NON_LOOPBACK_SERVER}"));
    cluster["certificate-authority"] = json!(lab::file_path("certs/apiserver.crt"));
    let token = lab::kubectl("config view --raw -o jsonpath={.users[0].user.token}");
    format!(
        "--kubeconfig {}",
        root.write_kubeconfig(cluster, json!({"token": token}))
    )
}

fn run_migration_status(cluster: Value, variables: &[(&str, &str)]) -> CommandOutput {
    let root = Root::new();
    let args = format!("migration status {}", kubeconfig_flag(&root, cluster));
    CommandOutput::run(root.command(&args).envs(variables.iter().copied()))
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn https_proxy_is_used_with_its_credentials() {
    in_lab(&[], || {
        let (proxy, requests) = start_proxy();

        run_migration_status(
            json!({}),
            &[("HTTPS_PROXY", &format!("http://a:b@{proxy}"))],
        )
        .succeeds();

        let request = requests.try_recv().unwrap();
        assert!(
            request.starts_with(&format!("CONNECT {NON_LOOPBACK_SERVER} ")),
            "{request}"
        );
        // `YTpi` is `a:b` in Base64.
        assert!(request.contains("Basic YTpi"), "{request}");
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn the_no_proxy_variable_exempts_the_server() {
    in_lab(&[], || {
        let (proxy, requests) = start_proxy();
        let direct = TcpListener::bind(NON_LOOPBACK_SERVER).unwrap();
        thread::spawn(move || direct.incoming().flatten().for_each(relay_to_api_server));

        let variables = [("HTTPS_PROXY", &*proxy), ("NO_PROXY", "a,192.0.2.0/24,")];
        run_migration_status(json!({}), &variables).succeeds();

        assert_eq!(requests.try_iter().count(), 0);
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn the_kubeconfigs_proxy_url_overrides_the_environment() {
    in_lab(&[], || {
        let (proxy, requests) = start_proxy();
        let (other, _) = start_proxy();

        let cluster = json!({"proxy-url": format!("http://{proxy}")});
        run_migration_status(cluster, &[("HTTPS_PROXY", &other), ("NO_PROXY", "*")]).succeeds();

        requests.try_recv().unwrap();
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn a_host_publishes_through_a_proxy() {
    in_lab(&[], || {
        lab::create_node();
        let (proxy, _) = start_proxy();
        let root = Root::new();
        let flag = kubeconfig_flag(&root, json!({}));
        let mut command = root.command(&format!("run --with-samples --node-name {NODE} {flag}"));

        let _host = Process::spawn(command.env("https_proxy", proxy));

        lab::expect_csi_drivers(&["csi.example.com"]);
    });
}

#[test]
fn a_credential_helper_gets_no_proxy_url_if_none_is_set() {
    let root = Root::new();
    let record = root.path("exec-info");
    let helper = json!({
        "apiVersion": "client.authentication.k8s.io/v1",
        "command": "sh",
        "args": ["-c", r#"echo "$KUBERNETES_EXEC_INFO" >"$0"; exit 1"#, record],
        "provideClusterInfo": true,
    });
    let cluster = json!({"server": "https://127.0.0.1:1"});
    let kubeconfig = root.write_kubeconfig(cluster, json!({"exec": helper}));

    let output = root.run(&format!("migration status --kubeconfig {kubeconfig}"));

    output.fails(2, "credentials");
    let info: Value = serde_json::from_slice(&fs::read(record).unwrap()).unwrap();
    assert_eq!(info["spec"]["cluster"]["server"], "https://127.0.0.1:1");
    assert_eq!(info["spec"]["cluster"]["proxy-url"], Value::Null);
}

#[test]
fn a_proxy_error_names_the_proxy_without_its_credentials() {
    let root = Root::new();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let proxy = listener.local_addr().unwrap();
    thread::spawn(move || listener.incoming().for_each(drop));
    let url = format!("http://a:secret@{proxy}");
    let cluster = json!({"server": "https://127.0.0.1:1", "proxy-url": url});
    let kubeconfig = root.write_kubeconfig(cluster, json!({}));

    let output = root.run(&format!("migration status --kubeconfig {kubeconfig}"));

    let output = output.fails(2, &format!("cannot connect through the proxy {proxy}"));
    assert!(!output.stderr.contains("secret"), "{output:?}");
}
