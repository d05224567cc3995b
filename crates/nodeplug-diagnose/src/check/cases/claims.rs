//! The case about a DRA driver's answers.

use std::collections::BTreeMap;

use nodeplug_wire::client::limits::DRA_DEADLINE;
use nodeplug_wire::client::{self, Client, DraService, ErrorKind};
use nodeplug_wire::proto::dra::v1::{self, Claim};
use nodeplug_wire::proto::dra::v1beta1;
use nodeplug_wire::text::with_causes;

use crate::check::kubelet::Plugin;
use crate::check::observation::{Definition, Observation};

pub(super) const CLAIMS: Definition = Definition {
    name: "claims",
    why: "The kubelet needs an answer for each claim, and keeps a pod until its claims are \
          unprepared.",
};

/// The error of each claim in an answer, by its UID. It is empty for a success.
type Errors = BTreeMap<String, String>;

/// `known` are claims that the driver can prepare.
pub(super) async fn claims(plugin: &Plugin, known: &[Claim]) -> Observation {
    let client = match plugin.connect(DRA_DEADLINE).await {
        Ok(client) => client,
        Err(error) => return Observation::fail(with_causes(&error)),
    };
    let unknown = [made_up(), made_up()];

    // Which service a kubelet calls depends on its version.
    let mut problems = Vec::new();
    for version in &plugin.info.supported_versions {
        let service = match version.as_str() {
            v1::VERSION => DraService::V1,
            v1beta1::VERSION => DraService::V1beta1,
            _ => continue,
        };
        if !known.is_empty() {
            problems.extend(try_known(&client, service, known).await.err());
        }
        problems.extend(try_unknown(&client, service, &unknown).await);
    }

    Observation::worst(problems).unwrap_or_else(|| {
        let count = known.len();
        Observation::pass(format!(
            "answers for 2 unknown claims, and prepares {count} known"
        ))
    })
}

fn made_up() -> Claim {
    let number = fastrand::u64(..1 << 48);
    Claim {
        namespace: "default".into(),
        name: format!("nodeplug-check-{number:x}"),
        uid: format!("00000000-0000-4000-8000-{number:012x}"),
    }
}

async fn prepare(
    client: &Client,
    service: DraService,
    claims: &[Claim],
) -> Result<Errors, client::Error> {
    let reply = client
        .node_prepare_resources(service, claims.to_vec())
        .await?;
    Ok(reply
        .claims
        .into_iter()
        .map(|(uid, one)| (uid, one.error))
        .collect())
}

async fn unprepare(
    client: &Client,
    service: DraService,
    claims: &[Claim],
) -> Result<Errors, client::Error> {
    let reply = client
        .node_unprepare_resources(service, claims.to_vec())
        .await?;
    Ok(reply
        .claims
        .into_iter()
        .map(|(uid, one)| (uid, one.error))
        .collect())
}

async fn try_known(
    client: &Client,
    service: DraService,
    claims: &[Claim],
) -> Result<(), Observation> {
    let prepared = prepare(client, service, claims).await;
    let unprepared = unprepare(client, service, claims).await;

    for (method, answer) in [
        ("NodePrepareResources", prepared),
        ("NodeUnprepareResources", unprepared),
    ] {
        let errors = answer.map_err(|error| Observation::fail(with_causes(&error)))?;
        if let Some(error) = first_error(method, claims, &errors)? {
            return Err(Observation::fail(error));
        }
    }
    Ok(())
}

/// A driver may fail to prepare these, but has nothing to undo for them.
async fn try_unknown(client: &Client, service: DraService, claims: &[Claim]) -> Vec<Observation> {
    let prepared = prepare(client, service, claims).await;
    let unprepared = unprepare(client, service, claims).await;

    let mut problems = Vec::new();
    if let Err(problem) = first_error_for_unknown("NodePrepareResources", claims, prepared) {
        problems.push(problem);
    }
    match first_error_for_unknown("NodeUnprepareResources", claims, unprepared) {
        Ok(None) => {}
        Ok(Some(error)) => problems.push(Observation::warn(error)),
        Err(problem) => problems.push(problem),
    }
    problems
}

fn first_error_for_unknown(
    method: &str,
    claims: &[Claim],
    answer: Result<Errors, client::Error>,
) -> Result<Option<String>, Observation> {
    match answer {
        Ok(errors) => first_error(method, claims, &errors),
        Err(error) if error.kind() == ErrorKind::Refused => Err(Observation::warn(format!(
            "one unknown claim fails all that are sent with it: {error}"
        ))),
        Err(error) => Err(Observation::fail(with_causes(&error))),
    }
}

/// Fails unless each claim has an answer.
fn first_error(
    method: &str,
    claims: &[Claim],
    errors: &Errors,
) -> Result<Option<String>, Observation> {
    let mut first = None;
    for Claim { name, uid, .. } in claims {
        let Some(error) = errors.get(uid) else {
            return Err(Observation::fail(format!(
                "{method} has no entry under the UID of the claim {name}"
            )));
        };
        if !error.is_empty() {
            first.get_or_insert(format!("{method} fails the claim {name}: {error}"));
        }
    }
    Ok(first)
}
