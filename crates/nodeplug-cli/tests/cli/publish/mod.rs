//! CSI drivers, published to a real API server.

use std::process::Command;

use nodeplug_testkit::isolation::{in_lab, in_lab_with};
use nodeplug_testkit::lab::{self, KUBELET_ROOT, NODE};
use nodeplug_testkit::{Fake, Process, Script, eventually};
use serde_json::{Value, json};

use crate::fixture::Root;

const NODE_IDS: &str = "csi.volume.kubernetes.io/nodeid";

type Start = fn(&Root, &str) -> Process;

macro_rules! under_both_identities {
    ($test:ident) => {
        mod $test {
            use super::*;

            #[test]
            #[ignore = "needs the lab: run scripts/cluster-tests"]
            fn as_the_node() {
                in_lab(&[], || $test(Root::node_host));
            }

            #[test]
            #[ignore = "needs the lab: run scripts/cluster-tests"]
            fn as_a_service_account() {
                in_lab(&[], || $test(Root::service_account_host));
            }
        }
    };
}

pub(crate) use under_both_identities;

#[track_caller]
fn expect_registered(fake: &Fake) {
    eventually("it is told of success", || {
        fake.verdicts().last() == Some(&true)
    });
}

fn entry(name: &str) -> Value {
    let csinode = lab::csinode();
    csinode["spec"]["drivers"]
        .as_array()
        .into_iter()
        .flatten()
        .find(|entry| entry["name"] == name)
        .cloned()
        .unwrap_or_default()
}

/// All that registration may touch, without what differs between any two runs.
fn published() -> Value {
    let (node, mut csinode) = (lab::node(), lab::csinode());
    for key in ["uid", "resourceVersion", "creationTimestamp"] {
        csinode["metadata"][key].take();
    }
    if let Some(entries) = csinode["spec"]["drivers"].as_array_mut() {
        entries.sort_by_key(|entry| entry["name"].to_string());
    }
    json!({"csinode": csinode, "labels": node["metadata"]["labels"], "annotations": node["metadata"]["annotations"]})
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn the_result_equals_the_kubelets() {
    let register_and_remove = |root: &Root| {
        let plain = root.serve(
            "a",
            Script::csi("Plain.example.com")
                .node_id("<a&b>")
                .max_volumes(-1),
        );
        let zoned = Script::csi("zoned")
            .max_volumes(1 << 40)
            .topology("z.example.com/b", "1")
            .topology("a", "");
        let zoned = root.serve("b", zoned);
        [&plain, &zoned].into_iter().for_each(expect_registered);
        let mut states = vec![published()];
        for (fake, name) in [(zoned, "zoned"), (plain, "Plain")] {
            fake.uninstall();
            eventually("it has left both objects", || {
                !published().to_string().contains(name)
            });
            states.push(published());
        }
        states
    };
    in_lab(&["--kubelet"], || {
        eventually("the kubelet has its Lease", || {
            !lab::get(&format!("-n kube-node-lease lease/{NODE}")).is_null()
        });
        let (root, kubeconfig) = (Root::new(), std::env::var("NODE_KUBECONFIG").unwrap());
        root.run(&format!("run --node-name {NODE} --kubeconfig {kubeconfig}"))
            .fails(1, "a live kubelet is renewing");
        let by_kubelet = register_and_remove(&Root::at(KUBELET_ROOT));

        lab::control("stop-kubelet");
        lab::kubectl(&format!("delete csinode {NODE}"));
        lab::kubectl(&format!("label node {NODE} a- z.example.com/b-"));
        let _host = root.node_host("--force");
        assert_eq!(register_and_remove(&root), by_kubelet);
    });
}

fn repairs_what_others_break(start: fn(&Root) -> Process) {
    lab::create_node();
    let root = Root::new();
    let mut host = start(&root);
    let driver = root.serve("a", Script::csi("a").topology("zone", "1"));
    expect_registered(&driver);
    let sound = published();
    for damage in [
        format!("delete csinode {NODE}"),
        format!(
            r#"patch csinode {NODE} --type merge -p {{"metadata":{{"annotations":null}},"spec":{{"drivers":[]}}}}"#
        ),
        format!("label node {NODE} zone-"),
        format!("annotate node {NODE} --overwrite {NODE_IDS}=junk"),
    ] {
        lab::kubectl(&damage);
        eventually(&format!("`{damage}` is undone"), || published() == sound);
    }
    host.wait_for_log("not valid JSON");

    lab::kubectl(&format!("annotate csinode {NODE} theirs=1"));
    lab::kubectl(&format!("delete node {NODE}"));
    lab::create_node();
    let uid = lab::node()["metadata"]["uid"].clone();
    eventually("the new Node owns the CSINode", || {
        lab::csinode()["metadata"]["ownerReferences"][0]["uid"] == uid
    });
    assert_eq!(
        (&published()["labels"], &published()["annotations"]),
        (&sound["labels"], &sound["annotations"])
    );
    assert_eq!(lab::csinode()["metadata"]["annotations"]["theirs"], "1");

    let (before, writes) = (published(), lab::writes());
    assert_eq!(host.terminate(), Some(0));
    let _host = start(&root);
    root.expect("a", "registered");
    assert_eq!(
        (published(), lab::writes()),
        (before, writes),
        "a restart writes nothing"
    );
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn the_nodes_identity_repairs_by_reading_again() {
    in_lab(&[], || {
        repairs_what_others_break(|root| root.node_host("--resync-period 300ms"))
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn a_service_account_repairs_by_watching() {
    in_lab(&[], || {
        repairs_what_others_break(|root| root.service_account_host("--resync-period 1h"))
    });
}

under_both_identities!(drivers_are_pending_until_the_node_and_the_api_server_are_there);
fn drivers_are_pending_until_the_node_and_the_api_server_are_there(start: Start) {
    let root = Root::new();
    let _host = start(&root, "--resync-period 1h");
    let expect_pending = |name, reason| {
        eventually(reason, || {
            root.expect(name, "pending")["error"]
                .as_str()
                .is_some_and(|error| error.contains(reason))
        });
    };
    let early = root.serve("a", Script::csi("a"));
    expect_pending("a", "does not exist yet");
    lab::create_node();
    expect_registered(&early);

    lab::control("stop-apiserver");
    early.uninstall();
    let late = root.serve("b", Script::csi("b"));
    expect_pending("b", "the API server is not available");
    root.run("status")
        .ok()
        .stdout
        .find("warning: the API server")
        .unwrap();
    lab::control("start-apiserver");
    expect_registered(&late);
    assert_eq!(
        (lab::csi_drivers(), late.verdicts()),
        (vec!["b".into()], vec![true])
    );
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn a_bad_driver_fails_alone_leaves_nothing_and_heals() {
    in_lab(&[], || {
        lab::create_node();
        lab::kubectl(&format!("label node {NODE} zone=east"));
        let rule = json!({"apiGroups": ["storage.k8s.io"], "apiVersions": ["v1"], "operations": ["CREATE", "UPDATE"], "resources": ["csinodes"]});
        let policy = json!({"matchConstraints": {"resourceRules": [rule]}, "validations": [{"expression": "!has(object.spec.drivers) || object.spec.drivers == null || object.spec.drivers.all(d, d.nodeID != 'banned')"}]});
        let binding = json!({"policyName": "p", "validationActions": ["Deny"]});
        for (kind, spec) in [
            ("ValidatingAdmissionPolicy", policy),
            ("ValidatingAdmissionPolicyBinding", binding),
        ] {
            lab::create(
                &json!({"apiVersion": "admissionregistration.k8s.io/v1", "kind": kind, "metadata": {"name": "p"}, "spec": spec}),
            );
        }
        let trial = json!({"apiVersion": "storage.k8s.io/v1", "kind": "CSINode", "metadata": {"name": "x"}, "spec": {"drivers": [{"name": "x", "nodeID": "banned"}]}});
        eventually("the policy holds", || {
            lab::try_kubectl("create --dry-run=server -f -", &trial.to_string()).is_err()
        });

        let root = Root::new();
        std::fs::create_dir(root.path("plugins_registry")).unwrap();
        let cases = [
            (
                Script::csi("collides").topology("zone", "west"),
                "zone=west, but the Node has zone=east",
            ),
            (
                Script::csi("forbidden").topology("topology.kubernetes.io/rack", "1"),
                "kubectl label node lab-node topology.kubernetes.io/rack=1",
            ),
            (
                Script::csi("banned").node_id("banned"),
                "ValidatingAdmissionPolicy",
            ),
        ];
        let bad = cases.map(|(script, reason)| {
            (
                root.serve(&script.info.name.clone(), script.topology("extra", "1")),
                reason,
            )
        });
        let good = root.serve("good", Script::csi("good"));
        let _host = root.node_host("--resync-period 1h");
        expect_registered(&good);
        for (fake, reason) in &bad {
            eventually("it is refused", || fake.verdicts() == [false]);
            assert!(
                fake.script().notices[0].error.contains(reason),
                "{:?}",
                fake.script().notices
            );
        }
        assert_eq!(lab::csi_drivers(), ["good"]);
        eventually("nothing is half written", || {
            let state = published();
            state["labels"] == json!({"zone": "east"})
                && state["annotations"][NODE_IDS] == r#"{"good":"node-1"}"#
        });

        let _banned_newcomer = root.serve("newcomer", Script::csi("good").node_id("banned"));
        root.expect("good", "failed");
        assert_eq!(entry("good")["nodeID"], "node-1");

        lab::kubectl(&format!(
            "label node {NODE} --overwrite zone=west topology.kubernetes.io/rack=1"
        ));
        lab::expect_csi_drivers(&["collides", "forbidden", "good"]);

        // A label that we may not put back holds up nothing else.
        lab::kubectl(&format!("delete csinode/{NODE} node/{NODE}"));
        lab::create_node();
        lab::expect_csi_drivers(&["collides", "forbidden", "good"]);
        eventually("it warns", || {
            root.run("status")
                .stdout
                .contains("may not put back the label")
        });
    });
}

under_both_identities!(updates_leave_no_gap_and_changed_entries_get_through);
fn updates_leave_no_gap_and_changed_entries_get_through(start: Start) {
    lab::create_node();
    let root = Root::new();
    let _host = start(&root, "--resync-period 1h");
    let first = root.serve("a", Script::csi("x"));
    expect_registered(&first);
    let version = lab::csinode()["metadata"]["resourceVersion"].clone();
    let renamed_over = root.serve("a", Script::csi("x"));
    expect_registered(&renamed_over);
    let beside = root.serve("b", Script::csi("x"));
    expect_registered(&beside);
    beside.uninstall();
    eventually("one instance is left", || root.plugins().len() == 1);
    assert_eq!(lab::csinode()["metadata"]["resourceVersion"], version);

    let changed = root.serve("b", Script::csi("x").node_id("new").topology("zone", "1"));
    expect_registered(&changed);
    assert_eq!(
        entry("x"),
        json!({"name": "x", "nodeID": "new", "topologyKeys": ["zone"]})
    );
    changed.uninstall();
    eventually("the rollback is published", || {
        entry("x")["nodeID"] == "node-1"
    });
}

under_both_identities!(orphans_get_their_grace_and_a_crashed_driver_stays);
fn orphans_get_their_grace_and_a_crashed_driver_stays(start: Start) {
    lab::create_node();
    let root = Root::new();
    let mut host = start(&root, "--resync-period 1h");
    let endpoint = root.serve("../csi.sock", Script::csi("crashed"));
    let fakes = [
        Script::csi("gone"),
        Script::csi("crashed").endpoint(endpoint.path()),
        Script::csi("stays"),
    ];
    let fakes = fakes.map(|script| root.serve(&script.info.name.clone(), script));
    fakes.iter().for_each(expect_registered);
    host.terminate();
    fakes[0].unlink();
    drop(endpoint);

    let mut host = start(&root, "--orphan-grace 1h");
    root.expect("stays", "registered");
    assert_eq!(lab::csi_drivers(), ["crashed", "gone", "stays"]);
    host.terminate();
    let _host = start(&root, "--orphan-grace 1s");
    lab::expect_csi_drivers(&["crashed", "stays"]);
    eventually("its node ID is gone", || {
        !published().to_string().contains("gone")
    });
}

under_both_identities!(a_hundred_drivers_share_their_writes_and_survive_conflicts);
fn a_hundred_drivers_share_their_writes_and_survive_conflicts(start: Start) {
    lab::create_node();
    let root = Root::new();
    let _host = start(&root, "--resync-period 1h");
    lab::expect_csi_drivers(&[]);
    let (before, staged) = (lab::writes(), root.path("staged"));
    std::fs::create_dir(&staged).unwrap();
    let fakes: Vec<_> = (0..100)
        .map(|n| root.serve(&format!("../staged/{n}"), Script::csi(&format!("d{n}"))))
        .collect();
    std::fs::rename(staged, root.path("plugins_registry/all")).unwrap();
    fakes.iter().for_each(expect_registered);
    assert_eq!(lab::csi_drivers().len(), 100);
    assert!(
        lab::writes() - before <= 10,
        "{} writes",
        lab::writes() - before
    );

    let churn = format!(
        "for i in $(seq 15); do kubectl annotate node/{NODE} csinode/{NODE} theirs$i=1; done"
    );
    let mut rival = Process::spawn(Command::new("sh").args(["-ec", &churn]));
    while rival.is_running() {
        let passing = root.serve("passing", Script::csi("passing"));
        expect_registered(&passing);
        passing.uninstall();
    }
    eventually("the last has left", || lab::csi_drivers().len() == 100);
    for object in [lab::node(), lab::csinode()] {
        assert_eq!(
            object["metadata"]["annotations"].as_object().unwrap().len(),
            16
        );
    }
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn a_mutable_count_is_refreshed_in_one_write() {
    in_lab_with(
        &[],
        &[(
            "APISERVER_ARGS",
            "--feature-gates MutableCSINodeAllocatableCount=true",
        )],
        || {
            lab::create_node();
            let spec = json!({"nodeAllocatableUpdatePeriodSeconds": 10});
            lab::create(
                &json!({"apiVersion": "storage.k8s.io/v1", "kind": "CSIDriver", "metadata": {"name": "a"}, "spec": spec}),
            );
            let root = Root::new();
            let _host = root.node_host("--resync-period 1h");
            let driver = root.serve("a", Script::csi("a").max_volumes(5));
            expect_registered(&driver);
            let before = lab::writes();
            driver.edit(|script| script.node.max_volumes_per_node = 3);
            eventually("the count is new", || {
                entry("a")["allocatable"]["count"] == 3
            });
            assert_eq!(lab::writes() - before, 1);
        },
    );
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn an_immutable_count_is_removed_and_added() {
    in_lab_with(
        &[],
        &[(
            "APISERVER_ARGS",
            "--feature-gates MutableCSINodeAllocatableCount=false",
        )],
        || {
            lab::create_node();
            let root = Root::new();
            let _host = root.service_account_host("--resync-period 1h");
            for count in [5, 3] {
                let driver = root.serve("a", Script::csi("a").max_volumes(count));
                expect_registered(&driver);
                assert_eq!(entry("a")["allocatable"]["count"], count);
            }
        },
    );
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn a_kubelet_that_comes_later_is_given_way() {
    in_lab(&[], || {
        lab::create_node();
        let root = Root::new();
        let mut host = root.node_host("--resync-period 200ms");
        lab::expect_csi_drivers(&[]);
        let spec = json!({"renewTime": humantime::format_rfc3339_micros(std::time::SystemTime::now()).to_string(), "leaseDurationSeconds": 40});
        lab::create(
            &json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": {"name": NODE, "namespace": "kube-node-lease"}, "spec": spec}),
        );
        assert_eq!(host.wait(), Some(1));
        host.wait_for_log("--force");
    });
}

#[test]
fn cluster_flags_are_checked_before_anything_is_touched() {
    let root = Root::new();
    root.run("run --kubeconfig x").fails(2, "--node-name");
    root.run("run --node-name a").fails(2, "--kubeconfig");
    root.run("run --node-name a --kubeconfig /no/such/file")
        .fails(2, "/no/such/file");
    assert!(!root.path("plugins_registry").exists());
}
