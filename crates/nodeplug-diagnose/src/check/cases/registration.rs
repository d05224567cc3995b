//! The cases of a first registration.

use std::collections::HashSet;
use std::time::Duration;

use nodeplug_wire::proto::device::HEALTHY;
use nodeplug_wire::proto::registration::{CSI_PLUGIN, DRA_PLUGIN};
use nodeplug_wire::text::printable;
use nodeplug_wire::{MAX_SOCKET_PATH, rules};
use tokio::time::Instant;

use crate::check::Outcome::{Fail, Pass, Warn};
use crate::check::inspect::{self, FaultKind, GET_INFO_DEADLINE};
use crate::check::kubelet::{Contact, Stage};
use crate::check::{Report, Verdict, judge};

/// Gives the contact if a kubelet would have registered the plugin.
pub(crate) async fn run(
    stage: &mut Stage<'_>,
    report: &mut Report,
) -> anyhow::Result<Option<Contact>> {
    stage.start_plugin()?;
    let contact = stage.next_contact(stage.patience).await;
    let way = contact.as_ref().map(|contact| {
        if contact.announced {
            "through kubelet.sock"
        } else {
            "through plugins_registry"
        }
    });
    report.record(
        "registers",
        "A plugin has to keep running, with a socket in {root}/plugins_registry or a call to {root}/device-plugins/kubelet.sock once it serves.",
        judge(Fail, way),
    );
    let Ok(mut contact) = contact else {
        stage.keep_last_words();
        return Ok(None);
    };
    (report.kind, report.name) = (
        Some(printable(&contact.info.r#type)),
        Some(printable(&contact.info.name)),
    );

    let info = contact.info.clone();
    let versions = inspect::check_type(&info).and_then(|()| inspect::choose_version(&info));
    let mut accepted = report.record(
        "name",
        "Kubernetes refuses any other name.",
        judge(Fail, inspect::check_name(&info).map(|()| "valid")),
    );
    accepted &= report.record(
        "versions",
        "The kubelet refuses a type or a version that it does not know.",
        judge(Fail, versions),
    );
    let (case, why) = match info.r#type.as_str() {
        CSI_PLUGIN => (
            "node-info",
            "The kubelet calls NodeGetInfo once, and drops the driver if that goes wrong.",
        ),
        _ if contact.is_device_plugin() => (
            "device-list",
            "The node has only the devices that an open ListAndWatch reports.",
        ),
        _ => ("endpoint", "The kubelet makes its calls there."),
    };
    let endpoint = check_endpoint(&mut contact, stage.patience).await;
    accepted &= report.record(case, why, endpoint);
    let why = "Kubelets send the socket's path as :authority. In Rust, serve through nodeplug-sdk.";
    accepted &= report.record(
        "authority",
        why,
        check_authority(&contact, stage.patience).await,
    );
    if accepted && !contact.announced {
        accepted &= report.record(
            "deadlines",
            "The kubelet gives GetInfo 1 s, and its verdict 5 s.",
            check_deadlines(&contact).await,
        );
    }
    Ok(accepted.then_some(contact))
}

async fn check_endpoint(contact: &mut Contact, patience: Duration) -> Verdict {
    if let Some(path) = [&contact.socket, contact.endpoint()]
        .into_iter()
        .find(|path| !path.is_absolute() || path.as_os_str().len() > MAX_SOCKET_PATH)
    {
        return (
            Fail,
            format!(
                "the kubelet cannot dial {path:?}, which is no absolute path of up to {MAX_SOCKET_PATH} bytes"
            ),
        );
    }
    // The kubelet waits for the endpoint of a device plugin or a DRA driver, but not for that of a CSI driver.
    let deadline = Instant::now()
        + if contact.info.r#type == CSI_PLUGIN {
            Duration::ZERO
        } else {
            patience
        };
    let answer = loop {
        match inspect::ask_endpoint(&contact.info.r#type, contact.endpoint(), None, patience).await
        {
            Err(fault) if fault.kind == FaultKind::Dead && Instant::now() < deadline => {
                tokio::time::sleep(patience / 200).await
            }
            answer => break answer,
        }
    };
    match answer {
        Err(fault) => (Fail, fault.text),
        Ok(Some(info)) => judge(
            Fail,
            rules::check_node_info(&info).map(|()| format!("node ID {}", info.node_id)),
        ),
        Ok(None) if contact.is_device_plugin() => check_device_list(contact, patience).await,
        Ok(None) => (Pass, "serving".into()),
    }
}

async fn check_device_list(contact: &mut Contact, patience: Duration) -> Verdict {
    let devices = match contact.open_stream(patience).await {
        Ok(list) => list.devices,
        Err(fault) => {
            return (
                if fault.kind == FaultKind::Hangs {
                    Warn
                } else {
                    Fail
                },
                fault.text,
            );
        }
    };
    if let Some((lists, _)) = &mut contact.stream
        && let Ok(Ok(None) | Err(_)) =
            tokio::time::timeout(Duration::from_millis(100), lists.message()).await
    {
        return (Fail, "the stream ended after its first list".into());
    }
    let (mut ids, healthy) = (
        HashSet::new(),
        devices
            .iter()
            .filter(|device| device.health == HEALTHY)
            .count(),
    );
    if let Some(device) = devices
        .iter()
        .find(|device| device.health != HEALTHY && device.health.eq_ignore_ascii_case(HEALTHY))
    {
        (
            Fail,
            format!(
                "the health {:?} counts as unhealthy; write {HEALTHY:?}",
                device.health
            ),
        )
    } else if let Some(device) = devices
        .iter()
        .find(|device| device.id.is_empty() || !ids.insert(&device.id))
    {
        (Warn, format!("the ID {:?} is empty or repeated", device.id))
    } else {
        (
            if healthy == 0 { Warn } else { Pass },
            format!("{healthy} of {} devices healthy", devices.len()),
        )
    }
}

async fn check_authority(contact: &Contact, patience: Duration) -> Verdict {
    if !contact.announced {
        let forms = [
            (
                inspect::kubelet_authority(&contact.socket),
                Fail,
                "kubelets from 1.29",
            ),
            (
                contact.socket.display().to_string(),
                Warn,
                "kubelets up to 1.28",
            ),
        ];
        for (authority, severity, who) in forms {
            if let Err(fault) = inspect::get_info(&contact.socket, Some(&authority), patience).await
            {
                return (severity, format!("it rejects {who}: {fault}"));
            }
        }
    }
    let (kind, endpoint) = (&contact.info.r#type, contact.endpoint());
    match inspect::ask_endpoint(
        kind,
        endpoint,
        Some(&endpoint.display().to_string()),
        patience,
    )
    .await
    {
        Err(fault) if fault.kind == FaultKind::NotGrpc && kind != DRA_PLUGIN => {
            (Warn, "its endpoint rejects kubelets up to 1.25".into())
        }
        _ => (Pass, "takes every form that kubelets send".into()),
    }
}

async fn check_deadlines(contact: &Contact) -> Verdict {
    let started = Instant::now();
    if let Err(fault) = inspect::get_info(&contact.socket, None, GET_INFO_DEADLINE).await {
        return (Fail, fault.text);
    }
    let took = started.elapsed();
    judge(
        Warn,
        contact
            .confirm()
            .await
            .map(|()| format!("GetInfo took {took:.1?}")),
    )
}
