//! Finds out why a pod is stuck, or why a plugin is not registered with a real kubelet.
//!
//! An examination has three steps:
//!
//! 1. `collect/` reads a snapshot of facts from the API server, the node or a saved file. All
//!    I/O happens here. The facts are the plain data in `facts/`.
//! 2. `rules/` evaluates the snapshot. Each rule is a pure, synchronous function, and does not know
//!    which collector supplied its facts.
//! 3. The caller prints the [`Report`], which is defined in `report/`.
//!
//! An examination is read-only, with two exceptions: a [`DebugPod`] is created in the cluster, and
//! `run_flex_init` runs each Flexvolume driver's own code.
//!
//! # Adding a rule
//!
//! 1. If the rule needs a new fact, add a field in `facts/` and fill it in `collect/`. Record a
//!    failure to read it as a value, so that the rule can report the check as skipped.
//! 2. Write the rule in the folder of its subject in `rules/`, and call it from that folder's
//!    `mod.rs`. `rules/plugin/duplicates.rs` is a short one to copy. If the rule checks one step in
//!    setting up a volume or a device, add it as a link to a chain of dependencies. See
//!    `rules/chain.rs`.
//! 3. Test it on a few Kubernetes objects, as `tests/` does, or on hand-built facts, as
//!    `rules/tests/` does. If it reads a new kind of object, add that to `collect/saved/record.rs`.
//! 4. Add a heading for its finding code to `docs/findings.md`. In the CLI's `tests/cli/doctor/` or
//!    `tests/cli/pods/stuck/`, add a test that causes the real problem.

mod collect;
mod error;
mod facts;
mod report;
mod rules;
mod shell;
#[cfg(test)]
mod tests;

pub use collect::access::Access;
use collect::api::debug_pod::{DEFAULT_NAMESPACE, DebugPodConfig};
pub use collect::api::target::{ObjectName, Target};
use collect::host::Collector;
pub use collect::host::locate::Overrides;
pub use collect::saved::Recording;
pub use error::Error;
pub use facts::host::HostFacts;
pub use facts::objects::OwnerKind;
pub use report::{
    Finding, Fix, Healthy, Link, LinkState, Report, Severity, Skipped, Stall, Unconfirmed,
};

/// A privileged pod that collects the facts on the examined node. It is deleted afterwards.
#[derive(Debug)]
pub struct DebugPod {
    /// An image of this version of nodeplug.
    pub image: String,
    /// The namespace in which to create the pod. The default is `kube-system`.
    pub namespace: Option<String>,
}

/// Examines the plugins on this node, and compares them with the node's objects in the cluster.
///
/// This takes less than 5 s, and reports what it could not finish in that time as skipped. All
/// sockets are called concurrently, so a node with thousands of plugins needs a high limit on open
/// files. Dropping the future cancels its calls, and kills any Flexvolume driver that it is
/// running.
///
/// # Errors
///
/// Fails if `plugins_registry` is missing, unreadable or on a hung mount. An unreadable cluster is
/// not an error: the rules that need it are skipped.
pub async fn examine_this_node(
    overrides: Overrides,
    access: &Access,
    run_flex_init: bool,
) -> Result<Report, Error> {
    let collector = Collector::start(overrides).await?;
    let mut report = rules::run(&collector.collect_snapshot(access, run_flex_init).await);
    // In a container, do not add kubectl flags to the suggested commands. The flags would name a
    // kubeconfig or a context that exists only in that container.
    if !collector.is_in_container() {
        report.add_kubectl_flags(&access.kubectl_flags());
    }
    Ok(report)
}

/// Collects the facts on this node without evaluating them. This is what a [`DebugPod`] does.
///
/// # Errors
///
/// Fails in the same ways as [`examine_this_node`].
pub async fn collect_host_facts(
    overrides: Overrides,
    run_flex_init: bool,
) -> Result<HostFacts, Error> {
    let collector = Collector::start(overrides).await?;
    Ok(collector.collect_host_facts(run_flex_init).await)
}

/// Examines a target through the API server. Checks each of its chains of dependencies in order, up
/// to the first broken link.
///
/// Once credentials are loaded, one object takes less than 5 s. With a `debug_pod` it takes up to
/// 150 s more. Objects that the user may not read are reported as skipped.
///
/// To stop early, make the `interrupt` future complete. The debug pod is then deleted before this
/// function returns. If this function's future is dropped instead, a background task deletes the
/// pod, provided that the runtime keeps running.
///
/// # Errors
///
/// Fails if there is no cluster, if the target does not exist or cannot be read, or if `interrupt`
/// completes.
pub async fn examine(
    target: Target,
    access: &Access,
    debug_pod: Option<DebugPod>,
    interrupt: impl Future<Output = ()>,
) -> Result<Report, Error> {
    let debug_pod = debug_pod.map(|pod| DebugPodConfig {
        image: pod.image,
        namespace: pod.namespace.unwrap_or_else(|| DEFAULT_NAMESPACE.into()),
        kubectl_flags: access.kubectl_flags(),
    });
    let mut collection_report = Report::default();
    let collecting = collect::api::target::collect(
        access,
        target,
        debug_pod.as_ref(),
        interrupt,
        &mut collection_report,
    );

    let mut report = rules::run(&collecting.await?);
    report.merge(collection_report);
    report.sort();
    report.add_kubectl_flags(&access.kubectl_flags());
    Ok(report)
}

/// Repeats an examination on the facts that a [`Recording`] has saved. This needs no cluster.
///
/// # Errors
///
/// Fails if `text` is not such a file, or has a newer format.
pub async fn examine_saved(text: &str) -> Result<Report, Error> {
    Ok(rules::run(&collect::saved::collect(text).await?))
}
