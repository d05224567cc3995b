//! The `claims` case, which checks how a DRA driver prepares and unprepares ResourceClaims.

use std::collections::BTreeMap;
use std::path::PathBuf;

use nodeplug_util::text::{printable, with_causes};
use nodeplug_wire::client::limits::DRA_DEADLINE;
use nodeplug_wire::client::{self, Client, Detail, DraService};
use nodeplug_wire::proto::dra::v1::{self, Claim};
use nodeplug_wire::proto::dra::v1beta1;

use crate::kubelet::Plugin;
use crate::observation::{CaseDefinition, Observation};

pub(super) const CLAIMS: CaseDefinition = CaseDefinition {
    name: "claims",
    why: "The kubelet needs a result for each claim, and does not remove a pod until its claims \
          are unprepared.",
};

/// The per-claim errors of a response, by claim UID. An empty string means success.
type ClaimErrors = BTreeMap<String, String>;

/// Claims that the driver has been asked to prepare, but not yet to unprepare.
pub(crate) struct PreparedClaims {
    endpoint: PathBuf,
    service: DraService,
    claims: Vec<Claim>,
}

impl PreparedClaims {
    /// Unprepares the claims after an interrupt. Returns a description of any that may still be
    /// prepared.
    pub(super) async fn clean_up_after_interrupt(self) -> Option<String> {
        let response = match Client::connect(&self.endpoint).await {
            Ok(client) => unprepare(&client, self.service, &self.claims).await,
            Err(error) => Err(error),
        };
        check_unprepared(&self.claims, response).err()
    }
}

/// Runs the case. `known` lists claims that the driver can prepare. For as long as those claims may
/// be in the prepared state, they are stored in `pending_cleanup`, so that they can be unprepared
/// after an interrupt.
pub(super) async fn check_claims(
    plugin: &Plugin,
    known: &[Claim],
    pending_cleanup: &mut Option<PreparedClaims>,
) -> Observation {
    let client = match plugin.connect(DRA_DEADLINE).await {
        Ok(client) => client,
        Err(error) => return Observation::fail(with_causes(&error)),
    };
    let unknown = [random_claim(), random_claim()];

    // Test every advertised version of the DRA service, because different kubelet versions call
    // different service versions.
    let mut problems = Vec::new();
    for version in &plugin.info.supported_versions {
        let service = match version.as_str() {
            v1::VERSION => DraService::V1,
            v1beta1::VERSION => DraService::V1beta1,
            _ => continue,
        };
        if !known.is_empty() {
            *pending_cleanup = Some(PreparedClaims {
                endpoint: plugin.endpoint().to_owned(),
                service,
                claims: known.to_vec(),
            });
            problems.extend(check_known_claims(&client, service, known).await.err());
            *pending_cleanup = None;
        }
        problems.extend(check_unknown_claims(&client, service, &unknown).await);
    }

    Observation::worst(problems).unwrap_or_else(|| {
        let count = known.len();
        Observation::pass(format!(
            "returns results for 2 unknown claims, and prepares {count} known claims"
        ))
    })
}

fn random_claim() -> Claim {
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
) -> Result<ClaimErrors, client::Error> {
    let reply = client
        .node_prepare_resources(service, claims.to_vec())
        .await?;
    Ok(reply
        .claims
        .into_iter()
        .map(|(uid, result)| (uid, result.error))
        .collect())
}

async fn unprepare(
    client: &Client,
    service: DraService,
    claims: &[Claim],
) -> Result<ClaimErrors, client::Error> {
    let reply = client
        .node_unprepare_resources(service, claims.to_vec())
        .await?;
    Ok(reply
        .claims
        .into_iter()
        .map(|(uid, result)| (uid, result.error))
        .collect())
}

async fn check_known_claims(
    client: &Client,
    service: DraService,
    claims: &[Claim],
) -> Result<(), Observation> {
    let prepare_response = prepare(client, service, claims).await;
    let unprepare_response = unprepare(client, service, claims).await;

    let problems = [
        check_success("NodePrepareResources", claims, prepare_response).err(),
        check_unprepared(claims, unprepare_response).err(),
    ];
    let problems: Vec<_> = problems.into_iter().flatten().collect();
    if problems.is_empty() {
        return Ok(());
    }
    Err(Observation::fail(problems.join("; ")))
}

fn check_success(
    method: &str,
    claims: &[Claim],
    response: Result<ClaimErrors, client::Error>,
) -> Result<(), String> {
    let errors = response.map_err(|error| with_causes(&error))?;
    first_error(method, claims, &errors)?.map_or(Ok(()), Err)
}

/// Checks a `NodeUnprepareResources` response. The error names the claims, because after a failure
/// the user has to unprepare them manually.
fn check_unprepared(
    claims: &[Claim],
    response: Result<ClaimErrors, client::Error>,
) -> Result<(), String> {
    check_success("NodeUnprepareResources", claims, response).map_err(|reason| {
        let names = claims
            .iter()
            .map(|claim| format!("{}/{}", claim.namespace, claim.name));
        let names = Vec::from_iter(names).join(", ");
        format!("{names} may still be prepared: {}", printable(&reason))
    })
}

/// Prepares and unprepares claims that do not exist. A driver may fail to prepare them, but
/// unpreparing should succeed, because there is nothing to undo.
async fn check_unknown_claims(
    client: &Client,
    service: DraService,
    claims: &[Claim],
) -> Vec<Observation> {
    let prepare_response = prepare(client, service, claims).await;
    let unprepare_response = unprepare(client, service, claims).await;

    let mut problems = Vec::new();
    if let Err(problem) =
        first_unknown_claim_error("NodePrepareResources", claims, prepare_response)
    {
        problems.push(problem);
    }
    match first_unknown_claim_error("NodeUnprepareResources", claims, unprepare_response) {
        Ok(None) => {}
        Ok(Some(error)) => problems.push(Observation::warn(error)),
        Err(problem) => problems.push(problem),
    }
    problems
}

fn first_unknown_claim_error(
    method: &str,
    claims: &[Claim],
    response: Result<ClaimErrors, client::Error>,
) -> Result<Option<String>, Observation> {
    match response {
        Ok(errors) => first_error(method, claims, &errors).map_err(Observation::fail),
        Err(error) if error.detail() == Detail::Refused => Err(Observation::warn(format!(
            "one unknown claim fails the whole request: {error}"
        ))),
        Err(error) => Err(Observation::fail(with_causes(&error))),
    }
}

/// Returns the first per-claim error, if any. Returns `Err` if the response has no entry for one of
/// the claims.
fn first_error(
    method: &str,
    claims: &[Claim],
    errors: &ClaimErrors,
) -> Result<Option<String>, String> {
    let mut first = None;
    for Claim { name, uid, .. } in claims {
        let Some(error) = errors.get(uid) else {
            return Err(format!(
                "{method} returned no entry for the UID of claim {name}"
            ));
        };
        if !error.is_empty() {
            first.get_or_insert(format!("{method} failed for claim {name}: {error}"));
        }
    }
    Ok(first)
}
