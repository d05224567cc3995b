//! Checks that Docker and Podman reach `nodeplug run`, and get its volumes.
//!
//! Codes: `engine-not-connected`, `engine-timeout-short`, `hidden-by-local-volume`.

use crate::doctor::facts::engines::{
    Engine, EngineFacts, HostedVolume, HostedVolumes, VolumePlugin,
};
use crate::doctor::report::{Finding, Fix, Report, Severity};
use crate::doctor::rules::chain::{fail_link, run_chain};
use crate::doctor::shell::quote;

/// A driver that attaches a disk, or that starts at boot, commonly needs this long.
const MIN_TIMEOUT_SECONDS: u64 = 30;

pub(super) fn check(hosted: &HostedVolumes, engines: &[EngineFacts], report: &mut Report) {
    let Some(sockets) = &hosted.engine_sockets else {
        report.skip(
            "the container engines",
            "the running host is older than this program; restart it",
        );
        return;
    };
    let has_engine_volumes = hosted
        .volumes
        .iter()
        .any(|volume| volume.was_created_by_engine() && volume.state != "retained");
    if sockets.is_empty() {
        if has_engine_volumes {
            report.add_error(
                "engine-not-connected",
                "the plugin host",
                "a container engine has created volumes here, but the host serves no engine, so \
                 Docker would replace them with empty local volumes",
                "Start the host through nodeplug.socket, or with --serve-volumes.",
            );
        }
        return;
    }

    let connected = Vec::from_iter(engines.iter().filter(|it| find_our_plugin(it).is_some()));
    for facts in engines {
        check_engine(facts, report);
    }
    for facts in &connected {
        let hidden = hosted
            .volumes
            .iter()
            .filter(|it| facts.local_volumes.contains(&it.name));
        for volume in hidden {
            report.add(hidden_volume_finding(
                facts.engine,
                volume,
                connected.len() == 1,
            ));
        }
    }
    if connected.is_empty()
        && !report
            .findings
            .iter()
            .any(|it| it.code == "engine-not-connected")
    {
        let severity = if has_engine_volumes {
            Severity::Error
        } else {
            Severity::Warning
        };
        report.add(Finding::new(
            severity,
            "engine-not-connected",
            sockets[0].display(),
            "the host serves volumes on this socket, but neither Docker nor Podman is configured to use it",
            "For Docker, serve /run/docker/plugins/nodeplug.sock. For Podman, add the socket to \
             [engine.volume_plugins] in /etc/containers/containers.conf.",
        ));
    }
}

fn find_our_plugin(facts: &EngineFacts) -> Option<&VolumePlugin> {
    facts
        .plugins
        .iter()
        .find(|plugin| plugin.host_socket.is_some())
}

fn check_engine(facts: &EngineFacts, report: &mut Report) {
    let engine = facts.engine;
    // A socket that another process listens on may belong to a host with another root.
    let dead_plugin = || {
        facts
            .plugins
            .iter()
            .find(|it| it.name == "nodeplug" && !it.is_listening)
    };
    let Some(plugin) = find_our_plugin(facts).or_else(dead_plugin) else {
        return;
    };
    let (name, socket) = (&plugin.name, plugin.socket.display());
    run_chain(report, format!("engine {engine}"), |chain| {
        if plugin.host_socket.is_none() {
            let message = format!(
                "{engine} looks for the volume driver {name} at this socket, but nothing listens on it"
            );
            let fix = "Add the socket to the host's --serve-volumes, or correct the engine's configuration.";
            return fail_link(
                "socket",
                Finding::error("engine-not-connected", socket, message, fix),
            );
        }
        chain.pass_link(
            "socket",
            format!("the volume driver {name} is served at {socket}"),
        );
        if let Some(seconds) = facts
            .timeout_seconds
            .filter(|&it| it != 0 && it < MIN_TIMEOUT_SECONDS)
        {
            let message = format!(
                "{engine} waits only {seconds} s for a mount, so a container does not start if its driver is slow or late"
            );
            let fix = "Set volume_plugin_timeout = 150 under [engine] in /etc/containers/containers.conf.";
            return fail_link(
                "timeout",
                Finding::warning("engine-timeout-short", engine, message, fix),
            );
        }
        Ok(())
    });
}

fn hidden_volume_finding(engine: Engine, volume: &HostedVolume, is_only_engine: bool) -> Finding {
    // With two engines, the other one may be the volume's user. But only Docker creates a local
    // volume in place of ours.
    let severity = if (is_only_engine || engine == Engine::Docker) && volume.was_created_by_engine()
    {
        Severity::Error
    } else {
        Severity::Warning
    };
    let program = engine.to_string().to_lowercase();
    let fix = Fix::with_command(
        "Stop and remove the containers that use the local volume, copy out any data that they have \
         written, and remove the local volume. This shows where its data is:",
        format!("{program} volume inspect {}", quote(&volume.name)),
    );
    let message = format!(
        "{engine} has a local volume of the same name, and gives containers that one instead of the host's volume"
    );
    Finding::new(
        severity,
        "hidden-by-local-volume",
        &volume.name,
        message,
        fix,
    )
}
