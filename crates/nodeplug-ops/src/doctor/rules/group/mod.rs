//! Checks each member of a group, and reports each cause once, with the objects that it affects.

mod owner;
mod persistent_volume;

use std::collections::{BTreeMap, BTreeSet};

use super::chain::run_chain;
use super::pod::{self, stuck};
use super::volume::{claim, deletion, duplicates, other_node, resize, usage};
use super::{build_context, kubectl};
use crate::doctor::facts::group::{GroupFacts, Member, MemberName, Sample, SharedHandle};
use crate::doctor::facts::objects::{RETRY_SECONDS, seconds_since};
use crate::doctor::facts::{ClaimFacts, NodeContext, NodeFacts, Snapshot, Stage};
use crate::doctor::report::{Finding, Fix, LinkState, Report, Severity, Stall};
use crate::doctor::rules::chain::{Chain, ChainResult, fail_link, fail_link_if_some};

/// The findings so far, by their cause.
type Causes = BTreeMap<String, Finding>;

pub(super) fn check(snapshot: &Snapshot, group: &GroupFacts, report: &mut Report) {
    report.set_title(&group.title);
    let mut causes = Causes::new();
    for sample in &group.samples {
        check_sample(snapshot, group, sample, &mut causes, report);
    }
    for shared in &group.shared_handles {
        let finding = shared_handle_finding(shared);
        // A pod that has both volumes has the more specific finding.
        causes.entry(cause_key(&finding)).or_insert(finding);
    }
    for finding in causes.into_values() {
        add_or_merge(report, finding);
    }
    if group.has_mounted_volumes {
        pod::skip_mounts(report);
    }
}

fn check_sample(
    snapshot: &Snapshot,
    group: &GroupFacts,
    sample: &Sample,
    causes: &mut Causes,
    report: &mut Report,
) {
    let mut outcomes = BTreeSet::new();
    for (name, member) in &sample.examined {
        let part = check_member(snapshot, name, member, group.is_named);
        report.merge_unreadable(&part);
        if group.is_named {
            show_member(name, member, &part, report);
        }
        outcomes.insert(BTreeSet::from_iter(part.findings.iter().map(cause_key)));
        for finding in part.findings {
            let known = causes
                .entry(cause_key(&finding))
                .or_insert_with(|| finding.clone());
            if finding.is_error() && !known.is_error() {
                let affects = std::mem::take(&mut known.affects);
                *known = finding;
                known.affects = affects;
            }
            if known.affects.last() != Some(&name.to_string()) {
                known.add_affected([name]);
            }
        }
    }

    let Some(first) = sample.others.first() else {
        return;
    };
    match (sample.symptom.stage, Vec::from_iter(&outcomes).as_slice()) {
        (Some(_), [keys]) if !keys.is_empty() => {
            for (_, finding) in causes.iter_mut().filter(|(key, _)| keys.contains(*key)) {
                finding.add_affected(&sample.others);
            }
        }
        (Some(stage), [] | [_, _, ..])
            if seconds_since(sample.since, snapshot.now) >= stuck::MAX_PROGRESS_SECONDS =>
        {
            let message = format!(
                "these objects are waiting in the stage {}. There are too many to examine each of them",
                stage.name()
            );
            let fix = Fix::with_command(
                "Examine one of them, or one namespace at a time:",
                kubectl::examine(first),
            );
            let finding = Finding::error(stuck::CODE, first, message, fix)
                .with_group_key(&format!("unexamined {}", stage.name()));
            let finding = finding.with_stall(Stall::new(stage, sample.since, snapshot.now));
            causes
                .entry(cause_key(&finding))
                .or_insert(finding)
                .add_affected(&sample.others);
        }
        (Some(stage), _) if stage != Stage::Use => report.skip_required(
            &format!("some objects in the stage {}", stage.name()),
            format!("there are too many to examine each, such as the {first}"),
        ),
        _ => report.skip_once(
            "some objects that show no problem",
            format!("there are too many to examine each, such as the {first}"),
        ),
    }
}

fn check_member(snapshot: &Snapshot, name: &MemberName, member: &Member, is_named: bool) -> Report {
    let mut report = Report::default();
    if let Member::Pod(facts, node) = member {
        pod::check(
            &build_context(snapshot, node, std::slice::from_ref(facts)),
            facts,
            &mut report,
        );
        // A controller has already replaced a pod that has failed.
        if !is_named
            && facts.pod.has_terminated()
            && !facts.pod.is_being_deleted()
            && facts.pod.metadata.controller().is_some()
        {
            report.downgrade_to_warnings();
        }
        return report;
    }

    let no_node = NodeFacts::empty("");
    let context = &build_context(snapshot, &no_node, &[]);
    run_chain(&mut report, name, |chain| match member {
        Member::Claim(facts) => check_claim(chain, context, facts),
        Member::Volume(facts) => persistent_volume::check(chain, context, facts),
        Member::Owner(facts) => owner::check(chain, context, facts),
        Member::Attachment(facts) => match facts
            .attachment
            .as_ref()
            .filter(|it| it.metadata.is_being_deleted())
        {
            Some(attachment) => {
                other_node::diagnose_detach(chain, context, attachment, &facts.controller)
            }
            None => Ok(()),
        },
        Member::Pod(..) => Ok(()),
    });
    report
}

fn check_claim(
    chain: &mut Chain<'_>,
    context: &NodeContext<'_>,
    facts: &ClaimFacts,
) -> ChainResult {
    let Some(claim) = facts.known_claim() else {
        return Ok(());
    };
    if claim.metadata.is_being_deleted() {
        // The deletion waits for the grace period of each pod that is stopping.
        let holders = facts
            .users
            .iter()
            .flatten()
            .filter(|user| !user.node.is_empty());
        let deadlines = Option::<Vec<_>>::from_iter(holders.map(|user| user.deletion_deadline));
        let due = deadlines
            .into_iter()
            .flatten()
            .max()
            .max(claim.metadata.deletion_timestamp);
        if seconds_since(due, context.now) < RETRY_SECONDS {
            return chain.stop_as_inconclusive("deletion", "the claim is being deleted");
        }
        let finding = deletion::claim_finding(chain, context, claim, facts, None);
        return fail_link("deletion", finding);
    }
    let user = facts
        .users
        .iter()
        .flatten()
        .find(|user| !user.has_terminated);
    claim::check_bound(chain, context, claim, facts, user)?;
    let events = chain.events(&facts.events);
    fail_link_if_some(
        "use",
        usage::check_condition(context, &claim.spec.volume_name, events.iter()),
    )?;
    resize::check(chain, context, facts, &[])
}

/// Adds a member's chains to the report. Each pod gets only one link.
fn show_member(name: &MemberName, member: &Member, part: &Report, report: &mut Report) {
    let mut links = part.chain.iter();
    if matches!(member, Member::Pod(..)) {
        let last_or_broken = links
            .clone()
            .rfind(|it| it.state == LinkState::Broken)
            .or(links.next_back());
        if let Some(link) = last_or_broken {
            report.add_link(&name.to_string(), &link.name, link.state, &link.text);
        }
    } else {
        report.chain.extend(links.cloned());
    }
    if part.has_step_in_progress && !part.has_errors() {
        report.skip_once(&name.to_string(), "one of its steps is still in progress");
        report.has_step_in_progress = true;
    }
}

fn shared_handle_finding(shared: &SharedHandle) -> Finding {
    let message = format!(
        "the PersistentVolumes {} have the same volumeHandle {}. A node treats them as one volume, so a pod may get the wrong data, or never start",
        shared.volumes.join(", "),
        shared.handle
    );
    let first = shared.volumes.first().map_or("", String::as_str);
    let mut finding = Finding::warning(
        duplicates::CODE,
        format!("PersistentVolume {first}"),
        message,
        duplicates::ADVICE,
    );
    finding.add_affected(shared.volumes.iter().map(|name| format!("pv {name}")));
    finding
}

/// Returns a text that is equal for two findings that have the same cause.
fn cause_key(finding: &Finding) -> String {
    // The subject of these findings is the pod itself, because no culprit is known.
    let subject = if [stuck::CODE, "pod-rejected"].contains(&finding.code) {
        ""
    } else {
        &finding.subject
    };
    format!("{} {subject}", finding.full_group_key())
}

/// Adds a finding, unless the checks of the cluster's nodes have already found its cause.
fn add_or_merge(report: &mut Report, finding: Finding) {
    let is_same_cause = |known: &&mut Finding| {
        let is_about_nodes = known.is_about_one_node || !known.nodes.is_empty();
        let has_same_culprit = known.subject == finding.subject
            || known.nodes.contains(&finding.subject)
            || (known.plugin.is_some() && known.plugin == finding.plugin);
        is_about_nodes && known.cause.is_none() && known.code == finding.code && has_same_culprit
    };
    let Some(known) = report.findings.iter_mut().find(is_same_cause) else {
        return report.add(finding);
    };
    if finding.is_error() {
        known.severity = Severity::Error;
    }
    known.affects.extend(finding.affects);
}
