//! Finds the in-tree volumes, at any depth of an object, that are not translated.

use nodeplug_kube::migration::{InTreePlugin, POD_VOLUME_POINTERS, RemovedPlugin};
use serde_json::Value;

use super::kind_and_name;

/// The maximum number of warnings for one object. No real object has more volumes than this. The
/// limit bounds memory, since each warning contains the full path of its volume.
const MAX_WARNINGS: usize = 1000;

/// Returns a warning for each untranslated volume, with its location and the reason.
pub(super) fn find(object: &Value) -> Vec<String> {
    let mut search = Search {
        root: object,
        path: Vec::new(),
        warnings: Vec::new(),
    };
    search.visit(object, None);
    search.warnings
}

struct Search<'a> {
    root: &'a Value,
    /// The path from the top-level object to the value that is being visited.
    path: Vec<PathSegment<'a>>,
    warnings: Vec<String>,
}

#[derive(PartialEq)]
enum PathSegment<'a> {
    Key(&'a str),
    Index(usize),
}

enum Plugin {
    Migratable,
    Removed(RemovedPlugin),
}

impl<'a> Search<'a> {
    /// `enclosing` is the nearest Kubernetes object that contains `value`, not counting the
    /// top-level object.
    fn visit(&mut self, value: &'a Value, mut enclosing: Option<&'a Value>) {
        match value {
            Value::Array(items) => {
                for (index, item) in items.iter().enumerate() {
                    self.descend(PathSegment::Index(index), item, enclosing);
                }
            }
            Value::Object(fields) => {
                if !self.path.is_empty()
                    && value["kind"].is_string()
                    && value["metadata"].is_object()
                {
                    enclosing = Some(value);
                }
                if let Some(plugin) = self.detect_plugin(value) {
                    self.add_warning(&plugin, enclosing);
                }
                for (key, field) in fields {
                    self.descend(PathSegment::Key(key), field, enclosing);
                }
            }
            _ => {}
        }
    }

    fn descend(
        &mut self,
        segment: PathSegment<'a>,
        value: &'a Value,
        enclosing: Option<&'a Value>,
    ) {
        self.path.push(segment);
        self.visit(value, enclosing);
        self.path.pop();
    }

    /// Returns the in-tree plugin of `value`, if it is a StorageClass, the spec of a
    /// PersistentVolume, or a pod's volume.
    fn detect_plugin(&self, value: &Value) -> Option<Plugin> {
        let is_volume =
            value["name"].is_string() || self.path.last() == Some(&PathSegment::Key("spec"));
        let is_class = value["kind"] == "StorageClass";
        let uses_plugin = |name: &str, field: &str| {
            (is_volume && value[field].is_object()) || (is_class && value["provisioner"] == name)
        };

        if InTreePlugin::ALL
            .iter()
            .any(|plugin| uses_plugin(plugin.name(), plugin.volume_field()))
        {
            return Some(Plugin::Migratable);
        }
        let mut removed = RemovedPlugin::ALL.iter().copied();
        removed
            .find(|plugin| uses_plugin(plugin.name(), plugin.volume_field()))
            .map(Plugin::Removed)
    }

    fn add_warning(&mut self, plugin: &Plugin, enclosing: Option<&Value>) {
        let reason = match plugin {
            Plugin::Removed(plugin) => format!(
                "{plugin} has no translation, and is removed in 1.{}; {}",
                plugin.removed_in(),
                plugin.advice()
            ),
            Plugin::Migratable if self.is_current_path_translated() => return,
            Plugin::Migratable if enclosing.is_some() => {
                "it is inside another object; render the outer object first, or pass the inner \
                 object separately"
                    .into()
            }
            Plugin::Migratable => {
                "no built-in Kubernetes type has a volume there; translate the resulting pod".into()
            }
        };

        if self.warnings.len() >= MAX_WARNINGS {
            self.warnings.truncate(MAX_WARNINGS);
            self.warnings
                .push("further volumes in it are not translated either".into());
            return;
        }

        let mut location = self.path_text();
        if let Some(object) = enclosing {
            location = format!("{} at {location}", kind_and_name(object));
        }
        let location = if location.is_empty() { "it" } else { &location };
        self.warnings
            .push(format!("{location} is not translated: {reason}"));
    }

    fn is_current_path_translated(&self) -> bool {
        match (self.root["kind"].as_str(), &self.path[..]) {
            (Some("StorageClass"), path) => path.is_empty(),
            (Some("PersistentVolume"), path) => path == [PathSegment::Key("spec")],
            (_, [list @ .., PathSegment::Index(_)]) => POD_VOLUME_POINTERS.iter().any(|pointer| {
                let segments: Vec<_> = pointer.split('/').skip(1).map(PathSegment::Key).collect();
                segments == list
            }),
            _ => false,
        }
    }

    fn path_text(&self) -> String {
        let segments = self.path.iter().map(|segment| match segment {
            PathSegment::Key(key) => format!(".{key:.253}"),
            PathSegment::Index(index) => format!("[{index}]"),
        });
        segments
            .collect::<String>()
            .trim_start_matches('.')
            .to_owned()
    }
}
