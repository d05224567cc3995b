//! The same plugins against the kubelet, and then against `nodeplug run`.

use std::collections::HashMap;
use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use nodeplug_testkit::isolation::own_program;
use nodeplug_testkit::{Fake, Process, Script, eventually_async, lab, usage};
use nodeplug_wire::Connection;
use nodeplug_wire::proto::registration::registration_client::RegistrationClient;
use nodeplug_wire::proto::registration::{InfoRequest, RegistrationStatus};
use tokio::time::sleep;

use crate::table::{Table, millis, percentile};

enum Host {
    Kubelet,
    Nodeplug(Option<Process>),
}

impl Host {
    fn registry(&self) -> PathBuf {
        format!(
            "/var/lib/{}/plugins_registry",
            if matches!(self, Self::Kubelet) {
                "kubelet"
            } else {
                "nodeplug"
            }
        )
        .into()
    }

    fn pid(&self) -> u32 {
        match self {
            Self::Nodeplug(Some(process)) => process.id(),
            _ => lab::file("kubelet.pid").trim().parse().unwrap(),
        }
    }

    /// Stops it, and empties its registry.
    fn stop(&mut self) {
        match self {
            Self::Kubelet => lab::control("stop-kubelet"),
            Self::Nodeplug(process) => drop(process.take()),
        }
        let _ = fs::remove_dir_all(self.registry());
        fs::create_dir_all(self.registry()).unwrap();
    }

    /// The kubelet is always in the cluster.
    fn start(&mut self, in_cluster: bool) {
        let Self::Nodeplug(process) = self else {
            return lab::control("start-kubelet");
        };
        let mut command = Command::new(own_program("nodeplug"));
        let cluster = [
            "--force",
            "--node-name",
            lab::NODE,
            "--kubeconfig",
            &std::env::var("NODE_KUBECONFIG").unwrap(),
        ];
        *process = Some(Process::spawn(command.arg("run").args(if in_cluster {
            &cluster[..]
        } else {
            &[]
        })));
    }

    async fn restart(&mut self, in_cluster: bool) {
        self.stop();
        self.start(in_cluster);
        notified(&self.serve(Script::dra("warm-up"))).await;
        sleep(Duration::from_secs(1)).await;
    }

    fn serve(&self, script: Script) -> Fake {
        let path = self.registry().join(&script.info.name);
        script.serve(path)
    }
}

async fn notified(fake: &Fake) -> Instant {
    tokio::time::timeout(
        Duration::from_secs(120),
        fake.until(|script| script.first_notice_at.is_some()),
    )
    .await
    .unwrap();
    assert!(fake.verdicts()[0], "{:?}", fake.script().notices);
    fake.script().first_notice_at.unwrap()
}

async fn last_notified(fakes: &[Fake]) -> Instant {
    futures_util::future::join_all(fakes.iter().map(notified))
        .await
        .into_iter()
        .max()
        .unwrap()
}

/// Uneven, so that arrivals fall on every phase of the kubelet's loop.
async fn pause(about_millis: u64) {
    sleep(Duration::from_micros(
        about_millis * fastrand::u64(500..1500),
    ))
    .await;
}

type Figures = Vec<(&'static str, &'static str, f64)>;

pub(crate) async fn compare(table: &mut Table) {
    fastrand::seed(1);
    let kubelet = measure(&mut Host::Kubelet).await;
    let mut host = Host::Nodeplug(None);
    for ((measure, unit, ours), (.., theirs)) in measure(&mut host).await.into_iter().zip(kubelet) {
        table.row(measure, unit, Some(theirs), ours);
    }
    table.row(
        "10,000 plugins at once: CPU time",
        "ms",
        None,
        cpu_for_crowd(&mut host, 10).await,
    );
    host.stop();
    table.row(
        "The floor: a connect and two calls, p50",
        "ms",
        None,
        percentile(floor().await, 50),
    );
}

async fn measure(host: &mut Host) -> Figures {
    let mut figures = Vec::new();
    host.restart(false).await;
    let latencies = latencies(async |index| host.serve(Script::dra(&format!("d{index}")))).await;
    figures.push((
        "Listening until notified, p50",
        "ms",
        percentile(latencies.clone(), 50),
    ));
    figures.push((
        "Listening until notified, p99",
        "ms",
        percentile(latencies, 99),
    ));
    host.restart(true).await;
    csinode_latencies(host, &mut figures).await;

    let (writes, started) = (lab::writes(), Instant::now());
    let drivers: Vec<_> = (0..100)
        .map(|index| host.serve(Script::csi(&format!("many{index}"))))
        .collect();
    figures.push((
        "100 CSI drivers at once",
        "ms",
        millis(last_notified(&drivers).await - started),
    ));
    figures.push((
        "100 CSI drivers at once: API writes",
        "",
        (lab::writes() - writes) as f64,
    ));
    figures.push((
        "1,000 plugins at once: CPU time",
        "ms",
        cpu_for_crowd(host, 1).await,
    ));
    // The next host is not to find its work done.
    lab::kubectl(&format!("delete csinode {}", lab::NODE));
    lab::kubectl(&format!(
        "annotate node {} csi.volume.kubernetes.io/nodeid-",
        lab::NODE
    ));

    let mut starts = Vec::new();
    for _ in 0..5 {
        host.stop();
        let fakes: Vec<_> = (0..10)
            .map(|index| host.serve(Script::dra(&format!("d{index}"))))
            .collect();
        let started = Instant::now();
        host.start(false);
        starts.push(millis(last_notified(&fakes).await - started));
    }
    figures.push((
        "Start until 10 sockets are registered",
        "ms",
        percentile(starts, 50),
    ));
    idle(host, &mut figures).await;
    watches(host, &mut figures).await;
    figures
}

async fn latencies(mut arrive: impl AsyncFnMut(usize) -> Fake) -> Vec<f64> {
    let mut arrivals = Vec::new();
    for index in 0..200 {
        arrivals.push((arrive(index).await, Instant::now()));
        pause(25).await;
    }
    futures_util::future::join_all(
        arrivals
            .iter()
            .map(async |(fake, listening)| millis(notified(fake).await - *listening)),
    )
    .await
}

/// A client on a thread of its own, which is told of each socket.
async fn floor() -> Vec<f64> {
    let (tell, mut sockets) = tokio::sync::mpsc::unbounded_channel::<PathBuf>();
    std::thread::spawn(move || {
        tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .unwrap()
            .block_on(async {
                while let Some(socket) = sockets.recv().await {
                    let mut client =
                        RegistrationClient::new(Connection::dial(&socket).await.unwrap());
                    client.get_info(InfoRequest {}).await.unwrap();
                    client
                        .notify_registration_status(RegistrationStatus {
                            plugin_registered: true,
                            error: String::new(),
                        })
                        .await
                        .unwrap();
                }
            });
    });
    latencies(async |index| {
        let fake = Script::dra("floor").serve(format!("/var/lib/floor-{index}"));
        tell.send(fake.path()).unwrap();
        fake
    })
    .await
}

/// Times are those at which a watch on the API server reports the change.
async fn csinode_latencies(host: &Host, figures: &mut Figures) {
    let mut watch = Command::new("kubectl")
        .args([
            "get",
            "--raw",
            "/apis/storage.k8s.io/v1/csinodes?watch=1&resourceVersion=0",
        ])
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let events = Arc::new(Mutex::new(Vec::new()));
    let (lines, record) = (
        BufReader::new(watch.stdout.take().unwrap()).lines(),
        events.clone(),
    );
    std::thread::spawn(move || {
        lines
            .map_while(Result::ok)
            .for_each(|line| record.lock().unwrap().push((Instant::now(), line)))
    });
    eventually_async("the watch is open", || !events.lock().unwrap().is_empty()).await;

    let name = |index: usize| format!("csi{index}x");
    let mut fakes = Vec::new();
    for (measure, listed) in [
        ("Listening until in the CSINode, p50", true),
        ("Removed until out of the CSINode, p50", false),
    ] {
        let mut times = Vec::new();
        for index in 0..40 {
            if listed {
                fakes.push(host.serve(Script::csi(&name(index))))
            } else {
                fakes[index].unlink()
            }
            times.push(Instant::now());
            pause(200).await;
        }
        let delay = |(index, since): (usize, &Instant)| {
            let events = events.lock().unwrap();
            events
                .iter()
                .find(|(at, line)| at > since && line.contains(&name(index)) == listed)
                .map(|(at, _)| millis(*at - *since))
        };
        let delays = || {
            times
                .iter()
                .enumerate()
                .map(delay)
                .collect::<Option<Vec<_>>>()
        };
        eventually_async("the CSINode has followed", || delays().is_some()).await;
        figures.push((measure, "ms", percentile(delays().unwrap(), 50)));
    }
    watch.kill().unwrap();
    watch.wait().unwrap();
}

/// The plugins are in other processes, since one could not hold the descriptors of ten thousand.
async fn cpu_for_crowd(host: &mut Host, thousands: usize) -> f64 {
    let mut samples = Vec::new();
    for _ in 0..3 {
        samples.push(cpu_for_one_crowd(host, thousands).await);
    }
    percentile(samples, 50)
}

async fn cpu_for_one_crowd(host: &mut Host, thousands: usize) -> f64 {
    host.restart(false).await;
    fs::remove_file(host.registry().join("warm-up")).unwrap();
    let before = usage::cpu_time(host.pid());
    let crowd = |index| {
        Process::spawn(
            Command::new(std::env::current_exe().unwrap())
                .arg("--crowd")
                .arg(host.registry().join(format!("c{index}"))),
        )
    };
    let crowds: Vec<_> = (0..thousands).map(crowd).collect();
    crowds
        .iter()
        .for_each(|crowd| crowd.wait_for_log("all notified"));
    let used = usage::cpu_time(host.pid()).saturating_sub(before);
    host.stop();
    millis(used)
}

pub(crate) async fn crowd(prefix: &str) {
    let serve = |index| {
        Script::dra(&format!("{}-{index}", prefix.rsplit('/').next().unwrap()))
            .serve(format!("{prefix}-{index}"))
    };
    let fakes: Vec<_> = (0..1000).map(serve).collect();
    last_notified(&fakes).await;
    println!("all notified");
    std::future::pending().await
}

async fn idle(host: &mut Host, figures: &mut Figures) {
    host.restart(false).await;
    fs::remove_file(host.registry().join("warm-up")).unwrap();
    let fakes: Vec<_> = (0..100)
        .map(|index| host.serve(Script::dra(&format!("d{index}"))))
        .collect();
    last_notified(&fakes).await;
    sleep(Duration::from_secs(1)).await;
    let before: HashMap<_, _> = usage::context_switches(host.pid()).into_iter().collect();
    sleep(Duration::from_secs(20)).await;
    let switches: u64 = usage::context_switches(host.pid())
        .iter()
        .map(|(thread, count)| count - before.get(thread).unwrap_or(&0))
        .sum();
    figures.push((
        "Idle for 20 s with 100 plugins: context switches",
        "",
        switches as f64,
    ));
    figures.push((
        "Idle with 100 plugins: resident",
        "MiB",
        usage::memory(host.pid(), "VmRSS:"),
    ));
}

async fn watches(host: &mut Host, figures: &mut Figures) {
    host.stop();
    let mount = host.registry().join("a-volume");
    fs::create_dir(&mount).unwrap();
    lab::control(&format!("mount -t tmpfs none {}", mount.display()));
    for (parent, count) in [(host.registry(), 5000), (mount.clone(), 100)] {
        (0..count).for_each(|index| fs::create_dir(parent.join(format!("d{index}"))).unwrap());
    }
    // The kubelet walks in order of name, so it finds this last.
    let last = host.serve(Script::dra("z"));
    host.start(false);
    notified(&last).await;
    let (watches, device) = (usage::watches(host.pid()), mount.metadata().unwrap().dev());
    let device = u64::from(rustix::fs::major(device) << 20 | rustix::fs::minor(device));
    figures.push((
        "5,000 directories: inotify watches",
        "",
        watches.len() as f64,
    ));
    figures.push((
        "5,000 directories: watches inside a mount",
        "",
        watches.iter().filter(|watched| **watched == device).count() as f64,
    ));
    lab::control(&format!("umount {}", mount.display()));
    host.stop();
}
