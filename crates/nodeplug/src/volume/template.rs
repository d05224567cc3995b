//! The settings that a restored or cloned volume inherits from its source.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::error::Error;
use super::machine::{Origin, Progress, Volume};
use super::operations::check_not_node_only;
use super::options::{DataSource, Options, ReclaimPolicy, ResolvedSource};
use super::parameters;
use super::request::{Definition, Source};
use super::shared::Shared;
use crate::runtime::lock;

/// The settings of a source volume. A snapshot's record contains them in this form, because the
/// snapshot may outlive its volume.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct Template {
    pub(super) size: Option<u64>,
    pub(super) parameters: BTreeMap<String, String>,
    /// `None` if it is not known whether the source was a block volume.
    block: Option<bool>,
    fs_type: String,
    mount_flags: Vec<String>,
    pub(super) secrets_file: Option<PathBuf>,
    pub(super) options: Options,
}

/// Omits the settings, because mount flags and parameters may contain secrets.
impl std::fmt::Debug for Template {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Template").finish_non_exhaustive()
    }
}

/// A snapshot or a volume that is ready to be copied.
pub(super) struct CopySource {
    pub(super) driver: String,
    pub(super) handle: String,
    /// The smallest size that the copy may have.
    pub(super) min_size: Option<u64>,
    pub(super) template: Template,
}

impl Template {
    pub(super) fn from_volume(volume: &Volume) -> Self {
        let (parameters, reclaim_policy) = match &volume.origin {
            Origin::Created { parameters, .. } => {
                (parameters.clone(), volume.options.reclaim_policy)
            }
            Origin::Imported | Origin::NodeOnly => (BTreeMap::new(), ReclaimPolicy::Retain),
        };
        Self {
            size: volume.size(),
            parameters,
            block: Some(volume.csi.access.is_block),
            fs_type: volume.csi.access.fs_type.clone(),
            mount_flags: volume.csi.access.mount_flags.clone(),
            secrets_file: volume.secrets_file.clone(),
            options: Options {
                source: None,
                request_digest: None,
                reclaim_policy,
                ..volume.options.clone()
            },
        }
    }
}

/// Returns an error unless a snapshot or a clone can be made of the volume.
pub(super) fn check_can_be_copied(volume: &Volume) -> Result<(), Error> {
    check_not_node_only(volume)?;
    if volume.creation != Progress::Done || volume.removal.is_some() {
        return Err(Error::conflict(format!(
            "the volume {} has not been created, or is being removed",
            volume.name
        )));
    }
    Ok(())
}

/// If the volume `name` is defined as a copy, finds its source, and fills in the settings that the
/// definition leaves open.
pub(super) fn resolve_source(
    shared: &Shared,
    name: &str,
    definition: &mut Definition,
) -> Result<(), Error> {
    let Some(source_name) = definition.copy_of.clone() else {
        return Ok(());
    };
    let current = match &source_name {
        DataSource::Snapshot(snapshot) => shared.snapshots.copy_source(snapshot),
        DataSource::Volume(volume) => find_volume(shared, volume),
    };
    let source = match (find_earlier_copy(shared, name, &source_name), current) {
        (Some(earlier), Ok(current)) if earlier.handle != current.handle => {
            return Err(Error::conflict(format!(
                "a volume of this name was copied from an earlier version of {source_name}; choose \
                 another name, or omit the source"
            )));
        }
        (Some(earlier), _) => Ok(earlier),
        (None, current) => current,
    };
    // A copy never gets a stable name. If the driver already had a volume of that name, it would
    // return that volume's data as the copy, or would copy the source over it.
    let had_host_id = definition.host_id.take().is_some();
    let source = source.map_err(|error| if had_host_id {
        error.with_hint(
            "if this copy existed before the host was reinstalled, find it with `nodeplug volume list --all`, and import it",
        )
    } else { error })?;
    inherit(definition, &source)
        .map_err(|reason| Error::invalid(format!("{source_name} {reason}")))?;
    if let Source::New(new) = &mut definition.source {
        parameters::use_random_names(&mut new.parameters);
    }
    if had_host_id {
        tracing::warn!(
            volume = name,
            "a host ID does not find a copy again; back up the host's records, or import the copy \
             after a reinstallation"
        );
    }
    definition.options.source = Some(ResolvedSource {
        name: source_name,
        handle: source.handle,
    });
    Ok(())
}

/// Handles a repeated request. Its source may have changed or been removed since the first request,
/// so the copy itself provides the settings.
fn find_earlier_copy(shared: &Shared, name: &str, source: &DataSource) -> Option<CopySource> {
    let table = lock(&shared.table);
    let copy = &table.get(name)?.volume;
    let recorded = copy
        .options
        .source
        .as_ref()
        .filter(|it| it.name == *source)?;
    let Origin::Created { size, .. } = copy.origin else {
        return None;
    };
    (copy.creation != Progress::Refused).then(|| CopySource {
        driver: copy.driver.clone(),
        handle: recorded.handle.clone(),
        min_size: None,
        template: Template {
            size,
            ..Template::from_volume(copy)
        },
    })
}

fn find_volume(shared: &Shared, name: &str) -> Result<CopySource, Error> {
    let entry = lock(&shared.table).get_cloned(name);
    let volume = entry
        .map_err(|_| Error::invalid(format!("there is no volume {name} to clone")))?
        .volume;
    check_can_be_copied(&volume)?;
    let template = Template::from_volume(&volume);
    Ok(CopySource {
        driver: volume.driver,
        handle: volume.csi.handle,
        min_size: template.size,
        template,
    })
}

/// An error continues a sentence that starts with the source's name.
fn inherit(definition: &mut Definition, source: &CopySource) -> Result<(), String> {
    let Source::New(new) = &mut definition.source else {
        return Err("cannot be copied into an imported volume; omit the handle".into());
    };
    let template = source.template.clone();
    if definition.driver.is_empty() {
        definition.driver.clone_from(&source.driver);
    } else if definition.driver != source.driver {
        return Err(format!(
            "belongs to {}, and only that driver can copy it",
            source.driver
        ));
    }

    new.size = new.size.or(template.size.max(source.min_size));
    if let Some(min_size) = source.min_size.filter(|min| new.size < Some(*min)) {
        return Err(format!(
            "needs at least {min_size} bytes; raise the size, or omit it"
        ));
    }
    if new.access.is_block && template.block == Some(false) {
        return Err("contains a file system, so its copy cannot be a block volume".into());
    }
    new.access.is_block |= template.block == Some(true);
    parameters::apply_reserved_parameters(new)
        .map_err(|error| format!("cannot be copied: {error}"))?;
    if new.access.fs_type.is_empty() {
        new.access.fs_type = template.fs_type;
    } else if !template.fs_type.is_empty() && new.access.fs_type != template.fs_type {
        return Err(format!(
            "contains a file system of the type {}, and its copy will too; omit the type",
            template.fs_type
        ));
    }

    let (options, inherited) = (&mut definition.options, template.options);
    let ownership = &mut options.ownership;
    ownership.uid = ownership.uid.or(inherited.ownership.uid);
    ownership.gid = ownership.gid.or(inherited.ownership.gid);
    ownership.mode = ownership.mode.or(inherited.ownership.mode);
    // Another class has its own parameters, mount flags, secrets and reclaim policy.
    if options.class.is_some() && options.class != inherited.class {
        return Ok(());
    }

    options.class = inherited.class;
    definition
        .reclaim_policy
        .get_or_insert(inherited.reclaim_policy);
    for (key, value) in template.parameters {
        new.parameters.entry(key).or_insert(value);
    }
    if new.access.mount_flags.is_empty() {
        new.access.mount_flags = template.mount_flags;
    }
    if options.secrets.is_empty() {
        options.secrets = inherited.secrets;
    }
    definition.secrets_file = definition.secrets_file.take().or(template.secrets_file);
    Ok(())
}
