//! A plugin with one defect, for the tests of `nodeplug check`: `defective-plugin ROOT DEFECT`.
#![allow(clippy::unwrap_used, reason = "tests")]

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::{Parser, ValueEnum};
use nodeplug_testkit::{FakePlugin, Script};
use nodeplug_wire::client::Client;
use nodeplug_wire::proto::device::{DeviceSpec, KUBELET_SOCKET, RegisterRequest, VERSION};
use nodeplug_wire::tonic::Status;
use nodeplug_wire::{SocketFile, is_listening};

const SOCKET: &str = "a.sock";
/// While a file with this name exists next to the socket, no instance binds again.
const NO_REBIND_MARKER: &str = ".stay-down";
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
    /// Resets calls that have a path as their `:authority`, as an unmodified tonic server does.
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
    /// On exit, removes whichever socket is at its path. Its successor does not bind again.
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
    /// A DRA driver that returns no result for a claim named `forgotten`, and an error for one
    /// named `bad`.
    Dra,
    FailsAllClaims,
    FailsAllClaimsAndCannotUnprepare,
    /// When asked to prepare claims, creates `ROOT/preparing` and hangs. Returns an error when
    /// asked to unprepare them.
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
            Self::StockTonic => csi.with(|script| script.is_stock_tonic = true),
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
                script.preferred_ids = vec!["unknown".into()];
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

    fn socket_path(self, root: &Path) -> PathBuf {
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
    let shutdown = nodeplug_util::signals::termination_token().unwrap();
    let socket = defect.socket_path(&root);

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
            fake.wait_until(|script| script.calls.contains(&"NodePrepareResources"))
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
            () = shutdown.cancelled() => {
                clean_up(defect, &fake);
                return;
            }
            () = wait_for_rebind(defect, &file) => {}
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
async fn wait_for_rebind(defect: Defect, file: &SocketFile) {
    file.displaced().await;
    tokio::time::sleep(REBIND_DELAY).await;

    let has_successor = file.path().exists();
    let has_no_rebind_marker = file.path().with_file_name(NO_REBIND_MARKER).exists();
    if !defect.binds_again() || has_successor || has_no_rebind_marker {
        std::future::pending::<()>().await;
    }
}

fn clean_up(defect: Defect, fake: &FakePlugin) {
    match defect {
        Defect::LeavesSocket => {}
        Defect::RemovesSocketByPath => {
            fs::write(fake.path().with_file_name(NO_REBIND_MARKER), "").unwrap();
            // The socket may have been removed already.
            let _ = fs::remove_file(fake.path());
        }
        _ => fake.unlink(),
    }
}
