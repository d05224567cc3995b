//! The cases of what happens to a plugin that is registered.

use std::fs;
use std::time::Duration;

use nodeplug_wire::is_listening;
use rustix::process::Signal;

use crate::check::Outcome::{Fail, Pass, Warn};
use crate::check::inspect;
use crate::check::kubelet::{Contact, Stage};
use crate::check::{Report, Verdict, judge};

/// For what a plugin need not do, so that one which does not is not waited on for long.
const COURTESY: Duration = Duration::from_secs(2);
const EXIT_DEADLINE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
enum Event {
    KubeletRestart,
    DroppedStream,
    DeletedSocket,
    Kill,
    Update,
    Sigterm,
}

const CASES: [(Event, &str, &str); 6] = [
    (
        Event::KubeletRestart,
        "kubelet-restart",
        "A kubelet that restarts knows no plugin, and deletes the sockets of device plugins.",
    ),
    (
        Event::DroppedStream,
        "dropped-stream",
        "The kubelet never opens a stream again by itself, and the devices stay offline.",
    ),
    (
        Event::DeletedSocket,
        "deleted-socket",
        "Without its socket the plugin is deregistered, until something restarts it.",
    ),
    (
        Event::Kill,
        "kill-9",
        "After a crash or a reboot, the old socket is still there.",
    ),
    (
        Event::Update,
        "overlap",
        "With maxSurge, the old pod stops after the new one has started.",
    ),
    (
        Event::Sigterm,
        "sigterm",
        "A socket that stays keeps a dead plugin registered.",
    ),
];

pub(crate) async fn run(
    stage: &mut Stage<'_>,
    contact: Contact,
    report: &mut Report,
) -> anyhow::Result<()> {
    let is_device_plugin = contact.is_device_plugin();
    let mut registered = Some(contact);
    for (event, name, why) in CASES
        .into_iter()
        .filter(|(event, ..)| is_device_plugin || !matches!(event, Event::DroppedStream))
    {
        let contact = match registered.take() {
            Some(contact) => Ok(contact),
            None => start_afresh(stage).await?,
        };
        let verdict = match contact {
            Ok(contact) => {
                let (verdict, contact) = play(stage, event, contact).await?;
                registered = contact;
                verdict
            }
            Err(seen) => (Fail, format!("before this case, on a clean start: {seen}")),
        };
        report.record(name, why, verdict);
    }
    Ok(())
}

/// Also gives the contact, if the plugin is registered afterwards.
async fn play(
    stage: &mut Stage<'_>,
    event: Event,
    mut contact: Contact,
) -> anyhow::Result<(Verdict, Option<Contact>)> {
    // Many device plugins look at their socket only every few seconds.
    let courtesy = stage.patience.min(
        if contact.announced && matches!(event, Event::DeletedSocket) {
            5 * COURTESY
        } else {
            COURTESY
        },
    );
    let (severity, wait) = match event {
        Event::KubeletRestart => {
            drop(contact);
            stage.restart_kubelet()?;
            (Fail, stage.patience)
        }
        Event::DroppedStream if !contact.announced => {
            contact.stream = None;
            let reopened = contact
                .open_stream(stage.patience)
                .await
                .map(|_| "serves a new stream");
            return Ok((judge(Warn, reopened), Some(contact)));
        }
        Event::DroppedStream => {
            drop(contact);
            (Warn, courtesy)
        }
        Event::DeletedSocket => {
            // The plugin may have removed it just now.
            let _ = fs::remove_file(&contact.socket);
            (Warn, courtesy)
        }
        Event::Kill => {
            kill_all(stage).await;
            stage.start_plugin()?;
            (Fail, stage.patience)
        }
        Event::Update => return overlap(stage, contact).await,
        Event::Sigterm => return Ok((terminate(stage, &contact).await, None)),
    };
    let result = register(stage, wait).await;
    // Its container would be restarted, which is a way to come back too.
    if matches!(event, Event::KubeletRestart)
        && stage
            .instances
            .iter_mut()
            .all(|instance| instance.exit_status().is_some())
    {
        return Ok((
            (Warn, "it exits, and relies on being restarted".into()),
            None,
        ));
    }
    Ok((
        judge(severity, result.as_ref().map(|_| "registers again")),
        result.ok(),
    ))
}

/// The kubelet's whole handshake with whatever comes next.
async fn register(stage: &mut Stage<'_>, wait: Duration) -> Result<Contact, String> {
    let mut contact = stage.next_contact(wait).await?;
    let deadline = tokio::time::Instant::now() + wait;
    while let Err(fault) = inspect::ask_endpoint(
        &contact.info.r#type,
        contact.endpoint(),
        None,
        stage.patience,
    )
    .await
    {
        if tokio::time::Instant::now() >= deadline {
            return Err(fault.text);
        }
        tokio::time::sleep(wait / 100).await;
    }
    // How well these two go has been judged in the first handshake.
    if contact.is_device_plugin() {
        let _ = contact.open_stream(COURTESY).await;
    }
    let _ = tokio::time::timeout(COURTESY / 2, contact.confirm()).await;
    Ok(contact)
}

async fn kill_all(stage: &mut Stage<'_>) {
    for mut instance in stage.instances.drain(..) {
        instance.stop(Signal::KILL, EXIT_DEADLINE).await;
    }
    crate::check::end_strays().await;
}

async fn start_afresh(stage: &mut Stage<'_>) -> anyhow::Result<Result<Contact, String>> {
    kill_all(stage).await;
    stage.remove_sockets();
    stage.start_plugin()?;
    Ok(register(stage, stage.patience).await)
}

async fn overlap(
    stage: &mut Stage<'_>,
    old: Contact,
) -> anyhow::Result<(Verdict, Option<Contact>)> {
    let courtesy = stage.patience.min(COURTESY);
    // Some plugins name their socket by the second in which they start, and no real update is that quick.
    tokio::time::sleep(Duration::from_secs(1)).await;
    stage.start_plugin()?;
    // A new instance may rightly wait for the old one to leave.
    let early = register(stage, courtesy).await;
    if let Some(status) = stage.instances.last_mut().and_then(|new| new.exit_status()) {
        return Ok((
            (
                Warn,
                format!("a second instance exits ({status}) while the first runs"),
            ),
            None,
        ));
    }
    // When a stream ends, the kubelet takes its resource offline by name, whoever has registered since.
    let outlives_handover = old.announced
        && old
            .stream
            .as_ref()
            .is_some_and(|(_, connection)| !connection.is_closed());
    stage
        .instances
        .remove(0)
        .stop(Signal::TERM, EXIT_DEADLINE)
        .await;
    drop(old);
    let result = match early {
        Ok(_) if outlives_handover => register(stage, courtesy).await.map_err(|_| {
            "the end of the old stream takes the devices offline, and the new instance does not register again".into()
        }),
        Ok(new) if is_listening(&new.socket) && is_listening(new.endpoint()) => Ok(new),
        Ok(_) => {
            register(stage, courtesy).await.map_err(|_| "the old instance took the new one's socket with it".into())
        }
        Err(_) => register(stage, stage.patience).await,
    };
    Ok((
        judge(
            Warn,
            result.as_ref().map(|_| "the new instance stays registered"),
        ),
        result.ok(),
    ))
}

async fn terminate(stage: &mut Stage<'_>, contact: &Contact) -> Verdict {
    for instance in &mut stage.instances {
        if !instance.stop(Signal::TERM, EXIT_DEADLINE).await {
            return (Warn, format!("it still runs after {EXIT_DEADLINE:?}"));
        }
    }
    if contact.socket.exists() {
        (Warn, "it leaves its socket behind".into())
    } else {
        (Pass, "removes its socket".into())
    }
}
