//! One plugin on one node, whether it was found as a pod, found as a socket, or not found.
//!
//! A rule that takes an [`Instance`] has one message and one fix. Both become more specific when
//! more is known: for example, a fix has a command only if the plugin's pod is known.

use std::path::Path;

use super::driver_pod::DriverPod;
use crate::doctor::report::{Finding, Fix};
use crate::doctor::rules::chain::format_age;
use crate::doctor::rules::kubectl;
use crate::doctor::shell::quote;

pub(crate) struct Instance<'a> {
    /// The name of the driver or the resource. It is empty for a device plugin whose resource is
    /// unknown.
    pub(crate) name: &'a str,
    pub(crate) presence: Presence<'a>,
}

/// How the plugin was found on the node, if it was.
#[derive(Clone, Copy)]
pub(crate) enum Presence<'a> {
    Pod(&'a DriverPod<'a, 'a>),
    /// The plugin responds on this socket.
    Socket(&'a Path),
    /// No pod on this node could be matched to the plugin.
    NotFound {
        node: &'a str,
    },
    /// The pods on this node have not been searched for the plugin.
    NotSearched {
        node: &'a str,
    },
}

impl<'a> Instance<'a> {
    pub(crate) fn new(name: &'a str, presence: Presence<'a>) -> Self {
        Self { name, presence }
    }

    pub(crate) fn pod(&self) -> Option<&'a DriverPod<'a, 'a>> {
        match self.presence {
            Presence::Pod(pod) => Some(pod),
            _ => None,
        }
    }

    /// Whether the plugin is known to be running.
    pub(crate) fn is_running(&self) -> bool {
        matches!(self.presence, Presence::Pod(_) | Presence::Socket(_))
    }

    /// Returns a description of the plugin for use in a message.
    pub(crate) fn describe(&self) -> String {
        match self.pod() {
            Some(pod) => format!("the plugin's pod {}", pod.name()),
            None if self.name.is_empty() => "a device plugin".to_owned(),
            None => format!("the plugin {}", self.name),
        }
    }

    /// Returns a sentence on what is known about the plugin's process, with a leading period.
    pub(crate) fn presence_sentence(&self) -> String {
        match self.presence {
            Presence::Pod(pod) => format!(
                ". The plugin's pod {} has been running for {}",
                pod.name(),
                format_age(pod.uptime())
            ),
            Presence::Socket(path) => format!(". The plugin responds at {}", path.display()),
            Presence::NotFound { .. } => ". No pod was found for the plugin".to_owned(),
            Presence::NotSearched { .. } => String::new(),
        }
    }

    /// Returns an error whose subject is the plugin's name.
    pub(crate) fn error(&self, code: &'static str, message: String, fix: Fix) -> Finding {
        Finding::error(code, self.name, message, fix).with_plugin(self.name)
    }

    /// Returns an error about one of the plugin's sockets. Its subject is that socket, if known.
    pub(crate) fn socket_error(&self, code: &'static str, message: String, fix: Fix) -> Finding {
        let Presence::Socket(path) = self.presence else {
            return self.error(code, message, fix);
        };
        let finding = Finding::error(code, path.display(), message, fix);
        match self.name {
            "" => finding,
            name => finding.with_plugin(name),
        }
    }

    /// Returns the fix for a plugin that has to register with the kubelet, or register again.
    pub(crate) fn fix_for_registration(&self) -> Fix {
        const RESTART_ADVICE: &str = "If this persists, fix any error in the plugin's log, and restart \
                               its pod so that it registers again";
        const START_ADVICE: &str = "Check that the plugin is installed and is running on the node.";
        match self.presence {
            Presence::Pod(pod) => {
                Fix::with_command(format!("{RESTART_ADVICE}:"), pod.restart_command())
            }
            Presence::Socket(_) => format!("{RESTART_ADVICE}.").into(),
            Presence::NotFound { node } => Fix::with_command(
                format!("{START_ADVICE} To list the node's pods:"),
                kubectl::list_pods_on_node(node),
            ),
            Presence::NotSearched { node } => Fix::with_command(
                format!("{START_ADVICE} To examine the node:"),
                format!("nodeplug doctor --node {}", quote(node)),
            ),
        }
    }
}
