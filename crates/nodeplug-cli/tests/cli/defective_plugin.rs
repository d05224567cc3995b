//! A plugin with one defect, for the tests of `nodeplug check`: `defective-plugin ROOT DEFECT`.
#![allow(clippy::unwrap_used, reason = "tests")]

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::{Parser, ValueEnum};
use nodeplug_testkit::{Fake, Script};
use nodeplug_wire::client::Client;
use nodeplug_wire::proto::device::{DeviceSpec, KUBELET_SOCKET, RegisterRequest, VERSION};
use nodeplug_wire::tonic::Status;
use nodeplug_wire::{SocketFile, is_listening};

const SOCKET: &str = "a.sock";
/// While a file with this name exists next to the socket, no instance binds again.
const STAY_DOWN: &str = ".stay-down";
/// Gives the process that removed the socket time to bind a replacement.
const REBIND_DELAY: Duration = Duration::from_millis(100);

#[derive(Parser)]
struct Args {
    root: PathBuf,
    defect: Defect,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Defect {
    /// Creates its socket outside the registry directory.
    WrongDirectory,
    InvalidName,
    UnknownVersion,
    EmptyNodeId,
    MisspeltHealth,
    EndpointIsUrl,
    /// Resets calls that have a path as their `:authority`.
    StockTonic,
    /// Takes longer for each call than the kubelet's `GetInfo` timeout.
    Slow,
    /// Calls `Register` at startup, and never again.
    RegistersOnce,
    /// Calls `Register` again when its socket is deleted, but not when its stream ends.
    IgnoresStream,
    /// Does not recreate a deleted socket.
    BindsOnce,
    /// Exits if a stale socket is at its path.
    TripsOverStaleSocket,
    /// On exit, removes any socket at its path, and its successor does not notice.
    RemovesSocketByPath,
    LeavesSocket,
    SocketForEachInstance,
    FailsNotification,
    /// Creates its socket outside the registry directory, and a symlink to it inside.
    Symlink,
    /// Calls `Register` once for each socket, and does not retry a rejection.
    GivesUp,
    CannotPublish,
    MissingDeviceFile,
    PrefersUnknown,
    /// Returns no result for a claim named `forgotten`, and an error for one named `bad`.
    Dra,
    FailsAllClaims,
    FailsAllClaimsAndCannotUnprepare,
    /// Creates `ROOT/preparing` and hangs when asked to prepare claims, and fails to unprepare
    /// them.
    HangsInPrepare,
}

impl Defect {
    fn script(self) -> Script {
        let csi = Script::csi("a");
        let device = Script::device("example.com/a").devices(1);
        match self {
            Self::InvalidName => Script::csi("a_b"),
            Self::UnknownVersion => Script::new("CSIPlugin", "a", "2.0.0"),
            Self::EmptyNodeId => csi.node_id(""),
            Self::MisspeltHealth => {
                device.with(|script| script.devices[0].health = "healthy".into())
            }
            Self::EndpointIsUrl => Script::dra("a").endpoint("unix:///a.sock"),
            Self::StockTonic => csi.with(|script| script.stock_tonic = true),
            Self::Slow => csi.with(|script| script.delay = Duration::from_millis(1200)),
            Self::RegistersOnce | Self::IgnoresStream | Self::GivesUp => device,
            Self::FailsNotification => {
                csi.failing("NotifyRegistrationStatus", Status::internal("no"))
            }
            Self::CannotPublish => csi.failing("NodePublishVolume", Status::unimplemented("no")),
            Self::MissingDeviceFile => device.with(|script| {
                script.allocation.devices.push(DeviceSpec {
                    container_path: "/dev/a".into(),
                    host_path: "/dev/no-such-device".into(),
                    permissions: "rw".into(),
                });
            }),
            Self::PrefersUnknown => device.with(|script| {
                script.options.get_preferred_allocation_available = true;
                script.preferred = vec!["unknown".into()];
            }),
            Self::Dra => Script::dra("a"),
            Self::FailsAllClaimsAndCannotUnprepare => Script::dra("a")
                .failing("NodePrepareResources", Status::not_found("no such claim"))
                .failing("NodeUnprepareResources", Status::unimplemented("")),
            Self::HangsInPrepare => Script::dra("a")
                .hanging("NodePrepareResources")
                .failing("NodeUnprepareResources", Status::internal("busy")),
            Self::FailsAllClaims => {
                Script::dra("a").failing("NodePrepareResources", Status::not_found("no such claim"))
            }
            _ => csi,
        }
    }

    fn calls_register(self) -> bool {
        matches!(
            self,
            Self::RegistersOnce | Self::IgnoresStream | Self::GivesUp
        )
    }

    fn binds_again(self) -> bool {
        !matches!(self, Self::RegistersOnce | Self::BindsOnce)
    }

    fn socket(self, root: &Path) -> PathBuf {
        if matches!(self, Self::WrongDirectory | Self::Symlink) {
            root.join(SOCKET)
        } else if self == Self::SocketForEachInstance {
            root.join(format!("plugins_registry/{}.sock", std::process::id()))
        } else if self.calls_register() {
            root.join("device-plugins").join(SOCKET)
        } else {
            root.join("plugins_registry").join(SOCKET)
        }
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let Args { root, defect } = Args::parse();
    let stop = nodeplug_util::signals::termination().unwrap();
    let socket = defect.socket(&root);

    if defect == Defect::TripsOverStaleSocket {
        let is_stale = socket.exists() && !is_listening(&socket);
        assert!(!is_stale, "address already in use");
    }

    loop {
        let fake = defect.script().serve(&socket);
        let file = SocketFile::at(&socket).await.unwrap();
        if defect == Defect::Symlink {
            symlink(&socket, root.join("plugins_registry").join(SOCKET)).unwrap();
        }
        if defect == Defect::HangsInPrepare {
            fake.until(|script| script.calls.contains(&"NodePrepareResources"))
                .await;
            fs::write(root.join("preparing"), "").unwrap();
        }
        while defect.calls_register()
            && !register(&socket, defect.script().info.name).await
            && defect == Defect::IgnoresStream
        {
            tokio::time::sleep(REBIND_DELAY).await;
        }

        tokio::select! {
            biased;
            () = stop.cancelled() => {
                clean_up(defect, &fake);
                return;
            }
            () = time_to_bind_again(defect, &file) => {}
        }
    }
}

/// Calls `Register`, and returns whether the kubelet accepted the plugin.
async fn register(socket: &Path, resource_name: String) -> bool {
    let request = RegisterRequest {
        version: VERSION.into(),
        endpoint: SOCKET.into(),
        resource_name,
        options: None,
    };
    let kubelet_socket = socket.with_file_name(KUBELET_SOCKET);
    let kubelet = Client::connect(&kubelet_socket).await.unwrap();
    kubelet.register(request).await.is_ok()
}

/// Waits until the socket is removed. Never returns if this plugin would not bind it again.
async fn time_to_bind_again(defect: Defect, file: &SocketFile) {
    file.displaced().await;
    tokio::time::sleep(REBIND_DELAY).await;

    let has_successor = file.path().exists();
    let must_stay_down = file.path().with_file_name(STAY_DOWN).exists();
    if !defect.binds_again() || has_successor || must_stay_down {
        std::future::pending::<()>().await;
    }
}

fn clean_up(defect: Defect, fake: &Fake) {
    match defect {
        Defect::LeavesSocket => {}
        Defect::RemovesSocketByPath => {
            fs::write(fake.path().with_file_name(STAY_DOWN), "").unwrap();
            // The socket may have been removed already.
            let _ = fs::remove_file(fake.path());
        }
        _ => fake.unlink(),
    }
}
