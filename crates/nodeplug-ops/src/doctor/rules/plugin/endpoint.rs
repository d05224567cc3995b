//! Checks the endpoint that a plugin reports to the kubelet: that it responds, and that it is the
//! plugin's own socket.
//!
//! Codes: `endpoint-unreachable`, `wrong-endpoint`.

use std::path::Path;

use serde_json::json;

use super::driver_pod::DriverPod;
use super::instance::Instance;
use crate::doctor::facts::{Location, Log, PluginSpec, REGISTRATION_PATH_FLAG, RegistrationState};
use crate::doctor::report::{Finding, Fix};
use crate::doctor::rules::chain::{ChainResult, fail_link_if_some};
use crate::doctor::rules::kubectl;

const LINK: &str = "endpoint";
/// How many seconds a registrar may wait for its driver before that is reported. A short wait is
/// normal at every start.
const DRIVER_START_SECONDS: i64 = 10;

/// What is known about a plugin's endpoint.
#[derive(Default)]
pub(crate) struct EndpointFacts<'a> {
    /// The path that the plugin reports to the kubelet.
    pub(crate) path: Option<&'a Path>,
    /// Where the plugin really listens, if that is known to differ from `path`.
    pub(crate) actual_location: Option<&'a Location>,
    /// Another CSI driver that listens at `path`.
    pub(crate) other_driver: Option<&'a str>,
    /// The error of the latest attempt to call the plugin.
    pub(crate) failure: Option<&'a str>,
}

pub(crate) fn check(plugin: &Instance<'_>, endpoint: &EndpointFacts<'_>) -> Option<Finding> {
    let (code, why) = match (
        endpoint.other_driver,
        endpoint.actual_location.map(Location::on_node),
    ) {
        (Some(other), _) => (
            "wrong-endpoint",
            format!(
                "that is the socket of {other}. The kubelet does not check this, and sends volume \
                 requests to the wrong driver"
            ),
        ),
        (None, actual) => {
            let why = match actual {
                Some(Some(socket)) => format!("its socket on the node is {}", socket.display()),
                Some(None) => "its socket is not in a hostPath volume".to_owned(),
                None if endpoint.failure.is_some() => "calls to the endpoint fail".to_owned(),
                None => return None,
            };
            ("endpoint-unreachable", why)
        }
    };
    let reports_clause = match endpoint.path {
        Some(path) => format!("reports that its endpoint's path is {}", path.display()),
        None => "reports an endpoint".to_owned(),
    };

    let message = format!("{} {reports_clause}, but {why}", plugin.describe());
    let finding = plugin.socket_error(code, message, suggest_fix(plugin, endpoint));
    Some(finding.with_evidence(endpoint.failure))
}

fn suggest_fix(plugin: &Instance<'_>, endpoint: &EndpointFacts<'_>) -> Fix {
    let advice = format!(
        "Make sure that the plugin is running, listens in a hostPath directory of its own, and \
         reports the host path of that socket. A CSI registrar connects to --csi-address, and \
         reports --{REGISTRATION_PATH_FLAG}"
    );
    match (plugin.pod(), endpoint.actual_location) {
        (Some(pod), Some(actual)) => fix_for_registration_path(pod, actual.on_node()),
        (Some(pod), None) => Fix::with_command(format!("{advice}:"), kubectl::edit(pod.workload)),
        (None, _) => format!("{advice}.").into(),
    }
}

/// Checks the endpoint of a CSI driver, as the registrar's flags and log describe it.
pub(crate) fn check_pod(driver: &DriverPod<'_, '_>, may_be_registered: bool) -> ChainResult {
    let spec = driver.workload.spec;
    let (path, actual) = (spec.registration_path(), spec.endpoint());
    let mut endpoint = EndpointFacts {
        path: path.as_deref().map(Path::new),
        ..EndpointFacts::default()
    };

    if let (Some(path), Some(actual)) = (endpoint.path, &actual) {
        let is_own_socket = actual.on_node() == Some(path);
        endpoint.other_driver = other_driver_at(driver, path, is_own_socket);
        // The kubelet calls the reported path before it registers a driver. So if the driver is
        // registered and no other driver listens there, the reported path must lead to the driver's
        // own socket, through a symlink that we cannot see.
        if !is_own_socket && (!may_be_registered || endpoint.other_driver.is_some()) {
            endpoint.actual_location = Some(actual);
        }
    }

    // If the kubelet rejected the driver, that is the better explanation, and
    // `registration::check_not_refused` reports it.
    let is_refused = matches!(
        driver.registration_state(),
        Some(RegistrationState::Refused(_))
    );
    if driver.uptime() >= DRIVER_START_SECONDS && (may_be_registered || !is_refused) {
        endpoint.failure = driver.workload.log().and_then(Log::waiting_for_driver_line);
    }
    fail_link_if_some(LINK, check(&driver.instance(), &endpoint))
}

fn other_driver_at<'s>(
    driver: &DriverPod<'s, '_>,
    socket: &Path,
    is_own_socket: bool,
) -> Option<&'s str> {
    let context = driver.context;
    for other in context.workloads.iter().filter(|other| other.pod.is_some()) {
        if let Some(name) = other.csi_driver.as_deref()
            && name != driver.plugin
            && other
                .spec
                .endpoint()
                .is_some_and(|endpoint| endpoint.on_node() == Some(socket))
        {
            return Some(name);
        }
    }

    // A driver that runs outside a pod has no pod spec that shows where it listens. It can only be
    // recognized by the convention that a socket's directory is named after its driver.
    let mut names = context.csi_drivers().into_iter();
    names.find(|name| {
        !is_own_socket && *name != driver.plugin && socket.iter().any(|part| part == *name)
    })
}

fn fix_for_registration_path(driver: &DriverPod<'_, '_>, socket: Option<&Path>) -> Fix {
    let patch = socket.and_then(|socket| {
        // Take the indices from the template, because a webhook may have added containers or
        // arguments to the pod.
        let template = driver.workload.daemonset?.template();
        let registrar = PluginSpec(template).registrar()?;
        let container_index = template
            .containers
            .iter()
            .position(|container| container.name == registrar.name)?;
        let index = registrar.args.iter().rposition(|arg| {
            arg.trim_start_matches('-')
                .starts_with(REGISTRATION_PATH_FLAG)
        })?;

        let (index, value) = match registrar.args[index].split_once('=') {
            Some((flag, _)) => (index, format!("{flag}={}", socket.display())),
            None => (index + 1, socket.display().to_string()),
        };
        let path = format!("/spec/template/spec/containers/{container_index}/args/{index}");
        Some(json!([{"op": "replace", "path": path, "value": value}]))
    });

    let command = match patch {
        Some(patch) => kubectl::patch(driver.workload, patch),
        None => kubectl::edit(driver.workload),
    };
    Fix::with_command(
        format!(
            "Set the registrar's --{REGISTRATION_PATH_FLAG} to the host path of the driver's own socket:"
        ),
        command,
    )
}
