//! Finds the in-tree volumes in an object that get no translation, at any depth.

use nodeplug_kube::migration::{InTreePlugin, POD_VOLUMES, RemovedPlugin};
use serde_json::Value;

use super::name_of;

/// An object that has more is no real one, and each warning repeats its path.
const MAX_WARNINGS: usize = 1000;

/// A warning for each, with its place and the reason.
pub(super) fn find(object: &Value) -> Vec<String> {
    let mut search = Search {
        top: object,
        path: Vec::new(),
        warnings: Vec::new(),
    };
    search.visit(object, None);
    search.warnings
}

struct Search<'a> {
    top: &'a Value,
    /// From the top to the value that is being visited.
    path: Vec<Step<'a>>,
    warnings: Vec<String>,
}

#[derive(PartialEq)]
enum Step<'a> {
    Key(&'a str),
    Index(usize),
}

enum Plugin {
    Migratable,
    Removed(RemovedPlugin),
}

impl<'a> Search<'a> {
    /// `wrapped` is the nearest object around `value` that is not the top one.
    fn visit(&mut self, value: &'a Value, mut wrapped: Option<&'a Value>) {
        match value {
            Value::Array(items) => {
                for (index, item) in items.iter().enumerate() {
                    self.descend(Step::Index(index), item, wrapped);
                }
            }
            Value::Object(fields) => {
                if !self.path.is_empty()
                    && value["kind"].is_string()
                    && value["metadata"].is_object()
                {
                    wrapped = Some(value);
                }
                if let Some(plugin) = self.plugin_in(value) {
                    self.note(&plugin, wrapped);
                }
                for (key, field) in fields {
                    self.descend(Step::Key(key), field, wrapped);
                }
            }
            _ => {}
        }
    }

    fn descend(&mut self, step: Step<'a>, value: &'a Value, wrapped: Option<&'a Value>) {
        self.path.push(step);
        self.visit(value, wrapped);
        self.path.pop();
    }

    /// Of a StorageClass, the spec of a PersistentVolume, or a pod's volume.
    fn plugin_in(&self, value: &Value) -> Option<Plugin> {
        let is_volume = value["name"].is_string() || self.path.last() == Some(&Step::Key("spec"));
        let is_class = value["kind"] == "StorageClass";
        let selects = |name: &str, field: &str| {
            (is_volume && value[field].is_object()) || (is_class && value["provisioner"] == name)
        };

        if InTreePlugin::ALL
            .iter()
            .any(|one| selects(one.name(), one.volume_field()))
        {
            return Some(Plugin::Migratable);
        }
        let mut removed = RemovedPlugin::ALL.iter().copied();
        removed
            .find(|one| selects(one.name(), one.volume_field()))
            .map(Plugin::Removed)
    }

    fn note(&mut self, plugin: &Plugin, wrapped: Option<&Value>) {
        let reason = match plugin {
            Plugin::Removed(plugin) => format!(
                "{plugin} has no translation, and is gone from 1.{}; {}",
                plugin.removed_in(),
                plugin.way_out()
            ),
            Plugin::Migratable if self.is_translated_here() => return,
            Plugin::Migratable if wrapped.is_some() => {
                "it is inside another object; render that first, or give this one by itself".into()
            }
            Plugin::Migratable => {
                "Kubernetes' own types keep no volume there; translate the pod that comes of it"
                    .into()
            }
        };

        if self.warnings.len() >= MAX_WARNINGS {
            self.warnings.truncate(MAX_WARNINGS);
            self.warnings
                .push("further volumes in it are not translated either".into());
            return;
        }

        let mut place = self.path_text();
        if let Some(object) = wrapped {
            place = format!("{} at {place}", name_of(object));
        }
        let place = if place.is_empty() { "it" } else { &place };
        self.warnings
            .push(format!("{place} is not translated: {reason}"));
    }

    fn is_translated_here(&self) -> bool {
        match (self.top["kind"].as_str(), &self.path[..]) {
            (Some("StorageClass"), path) => path.is_empty(),
            (Some("PersistentVolume"), path) => path == [Step::Key("spec")],
            (_, [list @ .., Step::Index(_)]) => POD_VOLUMES.iter().any(|pointer| {
                let steps: Vec<_> = pointer.split('/').skip(1).map(Step::Key).collect();
                steps == list
            }),
            _ => false,
        }
    }

    fn path_text(&self) -> String {
        let steps = self.path.iter().map(|step| match step {
            Step::Key(key) => format!(".{key:.253}"),
            Step::Index(index) => format!("[{index}]"),
        });
        steps.collect::<String>().trim_start_matches('.').to_owned()
    }
}
