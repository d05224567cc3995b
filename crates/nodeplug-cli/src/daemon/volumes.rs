//! The volume requests that the control API and the container engines have in common.

use std::time::Duration;

use anyhow::bail;
use nodeplug::csi::Driver;
use nodeplug::volume::{DataSource, Definition, Removal, State, Status};
use tokio::time::timeout;

use super::agent::Agent;
use super::caller::Caller;
use super::retry::{retry_transient, retry_while};
use crate::control::volumes::Settings;

/// Creates or imports a volume, and logs the outcome. `wait` is the time for which an absent driver
/// is waited for.
pub(super) async fn add(
    agent: &Agent,
    caller: Caller,
    name: &str,
    settings: Settings,
    creator: Option<&str>,
    wait: Duration,
) -> Result<Status, String> {
    let volumes = agent.node.volumes();
    let verb = if settings.handle.is_some() {
        "import"
    } else {
        "create"
    };
    let outcome = match (volumes.get(name).map(|it| it.state()), &settings.source) {
        (Some(State::Retained), _) => format!("reused the retained data of {name}"),
        (Some(State::Creating | State::Failed) | None, Some(source)) => {
            format!("created {name} from {source}")
        }
        (Some(State::Creating | State::Failed) | None, None) if verb == "import" => {
            format!("imported {name}")
        }
        (Some(State::Creating | State::Failed) | None, None) => format!("created {name}"),
        (Some(_), _) => format!("found that {name} already exists"),
    };

    let work = async {
        let definition = build_definition(agent, name, settings, wait).await;
        let mut definition =
            definition.map_err(|error| format!("cannot {verb} {name}: {error:#}"))?;
        if let Some(creator) = creator {
            definition = definition.creator(creator);
        }
        let added = retry_transient(wait, || volumes.add(name, definition.clone())).await;
        added.map_err(|error| error.to_string())
    };
    let describe = |volume: &Status| {
        format!(
            "{outcome}, with the handle {} of {}",
            volume.handle().unwrap_or("-"),
            volume.driver()
        )
    };
    caller.log(format!("{verb} {name}"), work, describe).await
}

/// Returns the log line for a volume's removal.
pub(super) fn describe_removal(name: &str, before: Option<&Status>, removal: Removal) -> String {
    let handle = before.and_then(Status::handle).unwrap_or("-");
    match removal {
        Removal::Deleted => format!("deleted {name} and its data, which had the handle {handle}"),
        Removal::Retained => format!("retained the data of {name}, with the handle {handle}"),
        _ => format!("forgot {name}, whose data stays under the handle {handle}"),
    }
}

/// Completes the settings from a class, and chooses the driver if nothing names one.
async fn build_definition(
    agent: &Agent,
    name: &str,
    mut settings: Settings,
    wait: Duration,
) -> anyhow::Result<Definition> {
    if settings.handle.is_some() {
        if settings.class.is_some() && !settings.is_class_applied {
            agent.classes.apply_to_import(name, &mut settings).await?;
        }
    } else if let Some(source) = &settings.source
        && settings.class.is_none()
    {
        complete_copy(agent, name, &source.clone(), &mut settings).await?;
    } else if settings.class.is_some() || settings.driver.is_empty() {
        agent.classes.apply(name, &mut settings).await?;
    }

    if settings.driver.is_empty() && settings.source.is_none() {
        settings.driver = find_sole_driver(agent, wait).await?;
    }
    Ok(settings.into_definition())
}

/// Adds the settings that a copy cannot inherit, because its source was imported.
async fn complete_copy(
    agent: &Agent,
    name: &str,
    source: &DataSource,
    settings: &mut Settings,
) -> anyhow::Result<()> {
    let (volumes, classes) = (agent.node.volumes(), &agent.classes);
    if let DataSource::Snapshot(snapshot) = source
        && let Some(snapshot) = volumes.snapshot(snapshot)
    {
        let driver = snapshot.driver();
        if snapshot.volume().is_none() && settings.driver.is_empty() {
            classes
                .apply_default_of_driver(driver, name, settings)
                .await?;
        } else if let Some(class) = snapshot
            .class()
            .filter(|_| !snapshot.has_volume_parameters())
        {
            classes
                .add_parameters(class, driver, name, settings)
                .await?;
        }
    } else if let DataSource::Volume(volume) = source
        && let Some(volume) = volumes.get(volume).filter(Status::is_imported)
        && let Some(class) = volume.class()
    {
        classes
            .add_parameters(class, volume.driver(), name, settings)
            .await?;
    }
    Ok(())
}

async fn find_sole_driver(agent: &Agent, wait: Duration) -> anyhow::Result<String> {
    const SCAN_DEADLINE: Duration = Duration::from_secs(30);

    let _ = timeout(SCAN_DEADLINE, agent.node.registry().synced()).await;
    let drivers = retry_while(wait, async || agent.node.csi().list(), Vec::is_empty).await;
    match Vec::from_iter(drivers.iter().map(Driver::name))[..] {
        [] => bail!("no CSI driver is registered; see `nodeplug status`"),
        // The only registered driver may be merely the first to have started.
        [name] if agent.csi_endpoints.len() <= 1 => Ok(name.to_owned()),
        ref names => bail!(
            "choose a class or a CSI driver, for example with -o driver=NAME or --driver NAME; the \
             registered drivers are: {}",
            names.join(", ")
        ),
    }
}
