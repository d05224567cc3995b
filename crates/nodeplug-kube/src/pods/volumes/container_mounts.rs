//! Resolves a container's `volumeMounts` to the paths that its runtime has to mount.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

use nodeplug_util::disk::mount_point::{self, Content};

use super::results::Volumes;
use super::{mount, paths, sub_path};
use crate::objects::VolumeMount;
use crate::pods::error::Error;
use crate::pods::pending::PendingRequest;
use crate::pods::pod::Pod;
use crate::pods::record::Plugin;
use crate::pods::shared::Shared;

/// What only the agent knows about a container. See
/// [`Pods::container_mounts`](crate::pods::Pods::container_mounts) for an example.
#[derive(Clone, Default)]
#[must_use]
pub struct ContainerSettings {
    env: BTreeMap<String, String>,
    agent_volumes: BTreeMap<String, PathBuf>,
}

impl ContainerSettings {
    /// Creates settings with no environment variables and no volumes.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds one of the container's environment variables, to which a `subPathExpr` may refer.
    pub fn env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.env.insert(name.into(), value.into());
        self
    }

    /// Adds one of the [`others`](Volumes::others) that the agent has set up, such as an `emptyDir`.
    /// Its `subPath` is then mounted as safely as that of a plugin's volume.
    pub fn agent_volume(mut self, name: impl Into<String>, path: impl Into<PathBuf>) -> Self {
        self.agent_volumes.insert(name.into(), path.into());
        self
    }
}

/// Omits the environment, since it may contain secrets.
impl fmt::Debug for ContainerSettings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ContainerSettings")
            .field("agent_volumes", &self.agent_volumes)
            .finish_non_exhaustive()
    }
}

/// One entry of a container's `volumeMounts`, ready for the container runtime. See
/// [`Pods::container_mounts`](crate::pods::Pods::container_mounts) for an example.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ContainerMount {
    spec: VolumeMount,
    host_path: PathBuf,
}

impl ContainerMount {
    /// Returns the volume's name in the pod spec.
    pub fn volume(&self) -> &str {
        &self.spec.name
    }

    /// Returns the path on the node. For a `subPath`, this is a bind mount outside the volume.
    pub fn host_path(&self) -> &Path {
        &self.host_path
    }

    /// Returns the mount point in the container.
    pub fn container_path(&self) -> &str {
        &self.spec.mount_path
    }

    /// Returns whether the mount must be read-only, because of its own `readOnly` or its volume's.
    pub fn is_read_only(&self) -> bool {
        self.spec.read_only
    }

    /// Returns the `mountPropagation`: `None`, `HostToContainer` or `Bidirectional`.
    pub fn propagation(&self) -> &str {
        match self.spec.mount_propagation.as_str() {
            "" => "None",
            mode => mode,
        }
    }
}

/// The arguments of one request.
pub(in crate::pods) struct ContainerRequest {
    pub(in crate::pods) pod: Pod,
    pub(in crate::pods) container: String,
    pub(in crate::pods) volumes: Volumes,
    pub(in crate::pods) settings: ContainerSettings,
}

impl ContainerRequest {
    /// The caller must hold the lock for the pod's volumes.
    pub(in crate::pods) async fn run(
        &self,
        shared: &Shared,
        request: &PendingRequest,
    ) -> Result<Vec<ContainerMount>, Error> {
        request.check_not_cancelled()?;
        let mut mounts = Vec::new();
        for (index, spec) in self
            .pod
            .container(&self.container)?
            .volume_mounts
            .iter()
            .enumerate()
        {
            let result = self.resolve(shared, request, index, spec.clone()).await;
            mounts.push(result.map_err(|error| {
                error.context(format!(
                    "volumeMount {:?} at {:?} of container {:?}",
                    spec.name, spec.mount_path, self.container
                ))
            })?);
        }
        Ok(mounts)
    }

    async fn resolve(
        &self,
        shared: &Shared,
        request: &PendingRequest,
        index: usize,
        mut spec: VolumeMount,
    ) -> Result<ContainerMount, Error> {
        let (mut host_path, dir_name) = match self.settings.agent_volumes.get(&spec.name) {
            Some(path) => (path.clone(), spec.name.clone()),
            None => self.find_plugin_volume(shared, request, &spec.name).await?,
        };
        let mut volumes = self.pod.spec().volumes.iter();
        spec.read_only |= volumes.any(|volume| volume.name == spec.name && volume.is_read_only());

        let sub_path = match spec.sub_path_expr.as_str() {
            "" => spec.sub_path.clone(),
            expression => expand_variables(expression, &self.settings.env)?,
        };
        if !sub_path.is_empty() {
            let uid = self.pod.uid();
            let target = paths::sub_path_target(
                &shared.settings.root,
                uid,
                &dir_name,
                &self.container,
                index,
            )?;
            let mounted =
                sub_path::mount(shared, uid, request, &host_path, &sub_path, &target).await;
            // The path is not quoted, because a variable in it may come from a Secret.
            mounted.map_err(|error| error.context("failed to prepare its subPath"))?;
            host_path = target;
        }
        Ok(ContainerMount { spec, host_path })
    }

    /// Returns the path of a volume that is still mounted, and the name of its directory.
    async fn find_plugin_volume(
        &self,
        shared: &Shared,
        request: &PendingRequest,
        name: &str,
    ) -> Result<(PathBuf, String), Error> {
        if self.volumes.others().iter().any(|other| other == name) {
            return Err(Error::invalid(
                "no plugin handles this volume; set it up, and pass its path to ContainerSettings::agent_volume",
            ));
        }
        let recorded = mount::job_for_volume(shared, &self.pod, name, request)?.recorded_volume();
        let is_unmounting = shared
            .records
            .get(self.pod.uid())
            .is_some_and(|record| record.unmounting);
        let is_ready = self
            .volumes
            .mounted()
            .iter()
            .any(|volume| volume.name() == name);
        // Without its mount, the container would write to the node's own disk.
        if let Some(recorded) = recorded.filter(|_| is_ready && !is_unmounting)
            && let Some(path) = working_path(shared, self.pod.uid(), &recorded.plugin).await?
        {
            return Ok((path, recorded.plugin.dir_name()));
        }
        Err(Error::not_ready(
            "the volume is not mounted; call mount_volumes again",
        ))
    }
}

/// Returns the path of a recorded volume, unless its mount is missing or dead.
async fn working_path(
    shared: &Shared,
    uid: &str,
    plugin: &Plugin,
) -> Result<Option<PathBuf>, Error> {
    let path = match plugin {
        Plugin::Csi(reference) => {
            let (manager, owner) = (
                &shared.parts.volumes,
                paths::mount_owner(uid, &reference.name),
            );
            let is_working = manager.check_mount(&reference.volume, &owner).await.is_ok();
            let mount = manager
                .node_mount(&reference.volume, &owner)
                .filter(|_| is_working);
            mount.map(|mount| mount.path().to_owned())
        }
        Plugin::Flex(mount) => {
            (!sub_path::is_dead_mount(&mount.path).await?).then(|| mount.path.clone())
        }
    };
    let Some(path) = path else {
        return Ok(None);
    };
    // A driver may publish files without a mount, and those may have been deleted.
    let content = mount_point::inspect(&path).await.map_err(Error::node)?;
    Ok((!matches!(content, Content::Missing | Content::Empty)).then_some(path))
}

/// Replaces each `$(NAME)` with its variable, and `$$` with `$`.
fn expand_variables(expression: &str, env: &BTreeMap<String, String>) -> Result<String, Error> {
    let (mut expanded, mut rest) = (String::new(), expression);
    while let Some((before, after)) = rest.split_once('$') {
        expanded += before;
        let reference = after.strip_prefix('(').and_then(|it| it.split_once(')'));
        let (text, remainder) = match reference {
            // An empty value would give the container the parent directory, with other pods' files.
            Some((name, remainder)) => match env.get(name).filter(|value| !value.is_empty()) {
                Some(value) => (value.as_str(), remainder),
                None => {
                    return Err(Error::not_ready(format!(
                        "its subPathExpr refers to the variable {name}, which is missing or empty"
                    )));
                }
            },
            None => ("$", after.strip_prefix('$').unwrap_or(after)),
        };
        expanded += text;
        rest = remainder;
    }
    Ok(expanded + rest)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn variables_are_expanded_once_and_must_have_a_value() {
        let env = [("A", "x"), ("B", "$(A)"), ("EMPTY", "")]
            .map(|(name, value)| (name.into(), value.into()));
        let expand = |expression| expand_variables(expression, &env.clone().into()).ok();

        assert_eq!(
            expand("$(A)/$(B)/$$(A)/$A/$(").unwrap(),
            "x/$(A)/$(A)/$A/$("
        );
        assert_eq!([expand("a/$(EMPTY)"), expand("$(MISSING)")], [None, None]);
    }
}
