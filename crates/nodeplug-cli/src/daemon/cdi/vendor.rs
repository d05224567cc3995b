//! Looks up the CDI devices that a plugin names in its response to `Allocate`.
//!
//! One CDI device cannot refer to another. The `containerEdits` of the plugin's devices are
//! therefore copied from the plugin's CDI files (the vendor specs) into the host's, so that a
//! single name gives a container the whole allocation.

use std::cell::OnceCell;
use std::path::{Path, PathBuf};
use std::{fs, io};

use nodeplug::device::Allocation;
use nodeplug_util::disk::StateFile;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::spec::{Edits, Names};

/// The directories that container engines search. A definition in a later directory wins.
const STANDARD_DIRS: [&str; 2] = ["/etc/cdi", "/var/run/cdi"];
/// Plugins that predate the field `cdi_devices` name their devices in annotations with this prefix.
const ANNOTATION_PREFIX: &str = "cdi.k8s.io/";
const MAX_FILE_BYTES: u64 = 16 << 20;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Spec {
    cdi_version: String,
    kind: String,
    /// Edits that are applied once to a container that uses any of the devices in this file.
    container_edits: Option<Map<String, Value>>,
    devices: Vec<Device>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Device {
    name: String,
    container_edits: Option<Map<String, Value>>,
}

/// The qualified names of the CDI devices that the plugin has named.
fn device_names(allocation: &Allocation) -> Vec<&str> {
    let mut names: Vec<_> = allocation
        .cdi_devices()
        .iter()
        .map(String::as_str)
        .collect();
    for (key, value) in allocation.annotations() {
        if key.starts_with(ANNOTATION_PREFIX) {
            names.extend(value.split(',').filter(|name| !name.is_empty()));
        }
    }
    names
}

/// Whether an allocation's CDI file depends on a plugin's own CDI files, which may change at any
/// time.
pub(super) fn uses_vendor_specs(allocation: &Allocation) -> bool {
    !device_names(allocation).is_empty()
}

/// The CDI files of other programs. They are read on first use, with blocking I/O.
pub(super) struct VendorSpecs<'a> {
    own_dir: &'a Path,
    names: &'a Names,
    /// The files of each directory, in order of decreasing precedence.
    specs_by_dir: OnceCell<Vec<Vec<Spec>>>,
}

impl<'a> VendorSpecs<'a> {
    pub(super) fn new(own_dir: &'a Path, names: &'a Names) -> Self {
        let specs_by_dir = OnceCell::new();
        Self {
            own_dir,
            names,
            specs_by_dir,
        }
    }

    /// Returns the edits of all CDI devices that the plugin has named, in the order in which a
    /// container engine would apply them.
    pub(super) fn collect_edits(&self, allocation: &Allocation) -> io::Result<Edits> {
        let mut edits = Edits::new();
        let mut seen_names = Vec::new();
        let mut seen_specs: Vec<&Spec> = Vec::new();
        for name in device_names(allocation) {
            if seen_names.contains(&name) {
                continue;
            }
            seen_names.push(name);
            let (spec, device) = self.find(name)?;
            if !seen_specs.iter().any(|seen| std::ptr::eq(*seen, spec)) {
                seen_specs.push(spec);
                edits.require_version(&spec.cdi_version);
                edits.append(spec.container_edits.clone().unwrap_or_default());
            }
            edits.append(device.container_edits.clone().unwrap_or_default());
        }
        Ok(edits)
    }

    fn find(&self, qualified_name: &str) -> io::Result<(&Spec, &Device)> {
        let (kind, name) = qualified_name.split_once('=').unwrap_or_default();
        let lookup_error = |problem: &str| {
            io::Error::other(format!(
                "the plugin names the CDI device {qualified_name:?}, {problem}"
            ))
        };
        for specs in self.specs_by_dir.get_or_init(|| self.read_all()) {
            let mut found = specs
                .iter()
                .filter(|spec| spec.kind == kind)
                .flat_map(|spec| spec.devices.iter().map(move |device| (spec, device)))
                .filter(|(_, device)| device.name == name);
            match (found.next(), found.next()) {
                (Some(only), None) => return Ok(only),
                (Some(_), Some(_)) => {
                    return Err(lookup_error("which is defined twice in one directory"));
                }
                (None, _) => {}
            }
        }
        let dirs = STANDARD_DIRS.join(" or ");
        Err(lookup_error(&format!(
            "which is not defined by any valid CDI file in the host's CDI directory, {dirs}"
        )))
    }

    #[expect(clippy::disallowed_methods, reason = "it runs on a blocking thread")]
    fn read_all(&self) -> Vec<Vec<Spec>> {
        let mut dirs = Vec::from(STANDARD_DIRS.map(PathBuf::from));
        let own_dir = self.own_dir.canonicalize().ok();
        if !dirs.iter().any(|dir| dir.canonicalize().ok() == own_dir) {
            dirs.extend(own_dir);
        }

        let read_dir = |dir| {
            let entries = fs::read_dir(dir).into_iter().flatten().flatten();
            entries
                .filter(|entry| !self.names.is_own_file(&entry.file_name().to_string_lossy()))
                .filter_map(|entry| read_spec(entry.path()))
                .collect()
        };
        dirs.iter().rev().map(read_dir).collect()
    }
}

/// Reads one CDI file. Like a container engine, this skips a file that it cannot read or parse.
#[expect(clippy::disallowed_methods, reason = "it runs on a blocking thread")]
fn read_spec(path: PathBuf) -> Option<Spec> {
    let read = || StateFile::new(path.clone()).read(MAX_FILE_BYTES).ok();
    match path.extension()?.to_str()? {
        "json" => serde_json::from_slice(&read()?).ok(),
        "yaml" => serde_saphyr::from_slice(&read()?).ok(),
        _ => None,
    }
}
