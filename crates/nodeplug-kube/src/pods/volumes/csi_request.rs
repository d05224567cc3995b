//! Builds the mount request for a pod's CSI volume, with the same parameters as the kubelet.

use std::collections::BTreeMap;

use nodeplug::csi::{self, AccessMode};
use nodeplug::volume::NodeMountRequest;
use nodeplug_util::disk::mount_point;

use super::existing::ExistingMount;
use super::job::{JobKind, MountJob};
use super::paths;
use super::source::Spec;
use crate::objects::{CsiDriver, CsiSource, ObjectReference};
use crate::pods::cluster::ObjectName;
use crate::pods::error::Error;

const KEY_PREFIX: &str = "csi.storage.k8s.io/";

type StringMap = BTreeMap<String, String>;

/// A pod's CSI volume, together with its driver's CSIDriver object.
pub(super) struct PodCsiVolume<'a> {
    job: &'a MountJob<'a>,
    spec: &'a Spec,
    source: &'a CsiSource,
    driver: &'a str,
    handle: String,
    has_csi_driver_object: bool,
    /// The driver's CSIDriver object, or the default settings if there is no such object.
    csi_driver: CsiDriver,
}

impl<'a> PodCsiVolume<'a> {
    /// Reads the CSIDriver, and checks that the driver can mount the volume.
    pub(super) async fn read(
        job: &'a MountJob<'a>,
        spec: &'a Spec,
        source: &'a CsiSource,
    ) -> Result<Self, Error> {
        let driver = source.driver.as_str();
        let csi_driver: Option<CsiDriver> =
            job.cluster()?.find(ObjectName::CsiDriver(driver)).await?;
        let handle = if spec.is_persistent {
            source.volume_handle.clone()
        } else {
            paths::inline_volume_handle(job.pod.uid(), &spec.name)
        };

        let volume = Self {
            job,
            spec,
            source,
            driver,
            handle,
            has_csi_driver_object: csi_driver.is_some(),
            csi_driver: csi_driver.unwrap_or_default(),
        };
        volume.check_registered().await?;
        volume.check_csi_driver_not_deleted()?;
        volume.check_lifecycle_mode()?;
        Ok(volume)
    }

    async fn check_registered(&self) -> Result<(), Error> {
        let (shared, driver) = (self.job.shared, self.driver);
        shared.wait_for_discovery(csi::PLUGIN_TYPE, driver).await?;
        if shared.parts.csi.get(driver).is_some() {
            return Ok(());
        }

        let mut reason =
            format!("the CSI driver {driver} is not registered on this node; start it");
        if let Some(plugin) = self.spec.migrated_from {
            reason +=
                &format!(", since {plugin} is migrated to it and there is no in-tree fallback");
        }
        Err(Error::plugin_absent(reason))
    }

    /// Returns an error if the CSIDriver of a republished volume has disappeared.
    ///
    /// The CSIDriver object is briefly missing while a driver is being reinstalled. Its volumes
    /// must not fall back to the default settings then, because that would stop their republishing.
    fn check_csi_driver_not_deleted(&self) -> Result<(), Error> {
        let is_republished = || {
            self.job
                .recorded_volume()
                .is_some_and(|it| it.needs_republishing())
        };
        if !self.has_csi_driver_object && is_republished() {
            let name = ObjectName::CsiDriver(self.driver);
            return Err(Error::not_ready(format!(
                "{name} no longer exists; create it"
            )));
        }
        Ok(())
    }

    /// Adds a hint to an attachment error if the driver has no CSIDriver object. Such a driver is
    /// assumed to require attachment, which is seldom intended.
    pub(super) fn add_attachment_hint(&self, error: Error) -> Error {
        if self.has_csi_driver_object {
            return error;
        }
        let name = ObjectName::CsiDriver(self.driver);
        error.context(format!(
            "{name} does not exist, so the volume has to be attached (if the driver does not \
             attach volumes, create a CSIDriver with attachRequired: false)"
        ))
    }

    fn lifecycle_mode(&self) -> &'static str {
        if self.spec.is_persistent {
            "Persistent"
        } else {
            "Ephemeral"
        }
    }

    fn check_lifecycle_mode(&self) -> Result<(), Error> {
        let (name, lifecycle) = (ObjectName::CsiDriver(self.driver), self.lifecycle_mode());
        if self.csi_driver.allows_lifecycle_mode(lifecycle) {
            return Ok(());
        }
        Err(if !self.has_csi_driver_object {
            Error::not_ready(format!(
                "{name} does not exist, and an inline volume needs it"
            ))
        } else {
            Error::invalid(format!(
                "{name} lacks {lifecycle} in its volumeLifecycleModes"
            ))
        })
    }

    /// Returns the volume's name in the Node's status.
    pub(super) fn unique_name(&self) -> String {
        paths::csi_unique_name(self.driver, &self.handle)
    }

    pub(super) fn requires_attachment(&self) -> bool {
        self.spec.is_persistent && self.csi_driver.requires_attachment()
    }

    pub(super) fn attachment_name(&self) -> Result<String, Error> {
        let node = &self.job.cluster()?.node_name;
        Ok(paths::attachment_name(&self.handle, self.driver, node))
    }

    /// Returns the parts of the request that need no further call to the API server.
    pub(super) fn base_request(&self) -> Result<NodeMountRequest, Error> {
        let (root, uid) = (&self.job.shared.settings.root, self.job.pod.uid());
        let (name, is_block) = (&self.spec.name, self.spec.is_block());
        let vol_data = to_map([
            ("driverName", self.driver),
            ("volumeHandle", &self.handle),
            ("specVolID", name),
            ("nodeName", &self.job.cluster()?.node_name),
            ("volumeLifecycleMode", self.lifecycle_mode()),
            ("attachmentID", &self.attachment_name()?),
        ]);

        let (owner, kubelet_target) = (
            paths::mount_owner(uid, name),
            paths::csi_target(root, uid, name, is_block)?,
        );
        let (target, staging) = match self.job.kind {
            JobKind::Adopt(existing) => (Some(existing.target.clone()), existing.staging.clone()),
            // An adopted mount is repaired and republished at its own path.
            _ => {
                let volume = paths::manager_volume_name(&self.unique_name());
                let recorded = self.job.shared.parts.volumes.node_mount(&volume, &owner);
                (recorded.map(|mount| mount.path().to_owned()), None)
            }
        };
        let target = target.unwrap_or_else(|| kubelet_target.clone());

        let mut request = NodeMountRequest::new(self.driver, self.csi_volume(), owner, &target)
            .read_only(self.spec.is_read_only)
            .inline(!self.spec.is_persistent)
            .needs_setup(self.should_apply_fs_group());
        request = if target == kubelet_target {
            request.like_kubelet(vol_data)
        } else {
            request.adopt()
        };
        Ok(match staging {
            Some(path) => request.adopt_staging(path),
            None if is_block => request.staging(paths::block_staging_dir(root, name)?),
            None => request,
        })
    }

    /// Returns whether the mount has to be repeated periodically.
    pub(super) fn requires_republish(&self) -> bool {
        self.csi_driver.spec.requires_republish && !self.spec.is_block()
    }

    /// Fetches the volume's Secrets and the pod's tokens, and adds them to the request.
    pub(super) async fn add_secrets(
        &self,
        request: NodeMountRequest,
    ) -> Result<NodeMountRequest, Error> {
        let mut stage_secret = self.source.node_stage_secret_ref.as_ref();
        if stage_secret.is_some() && !self.is_staged().await? {
            stage_secret = None;
        }
        let (stage_secrets, mut publish_secrets, tokens) = tokio::try_join!(
            fetch_secrets(self.job, stage_secret),
            fetch_secrets(self.job, self.source.node_publish_secret_ref.as_ref()),
            self.fetch_tokens(),
        )?;
        let mut attributes = self.pod_info_attributes();
        if self.csi_driver.spec.service_account_token_in_secrets {
            publish_secrets.extend(tokens);
        } else {
            attributes.extend(tokens);
        }
        Ok(request
            .publish_attributes(attributes)
            .stage_secrets(stage_secrets.into_iter().collect())
            .publish_secrets(publish_secrets.into_iter().collect()))
    }

    fn csi_volume(&self) -> csi::Volume {
        let mut access = access(self.spec, self.source);
        if let Some(group) = self.job.pod.fs_group().filter(|_| !self.spec.is_block()) {
            access = access.mount_group(group);
        }
        let mut volume = csi::Volume::new(&self.handle, access);
        for (key, value) in &self.source.volume_attributes {
            volume = volume.attribute(key, value);
        }
        volume
    }

    /// Returns whether the volume is staged before it is published.
    async fn is_staged(&self) -> Result<bool, Error> {
        let driver = self.job.shared.parts.csi.client(self.driver);
        let capabilities = driver.node_capabilities().await.map_err(Error::from_csi)?;
        Ok(self.spec.is_persistent && capabilities.stages())
    }

    /// Returns an error unless the agent's description of its mount is plausible and complete.
    pub(super) async fn check_existing_mount(&self, existing: &ExistingMount) -> Result<(), Error> {
        let content = mount_point::inspect(&existing.target).await;
        if !content.map_err(Error::node)?.is_mounted() {
            return Err(Error::invalid(format!(
                "nothing is mounted at {}; correct the path, or call mount_volumes for a new mount",
                existing.target.display()
            )));
        }
        if let Some(staging) = &existing.staging
            && mount_point::inspect(staging).await.map_err(Error::node)?
                == mount_point::Content::Missing
        {
            return Err(Error::invalid(format!(
                "the staging path {} does not exist; correct it",
                staging.display()
            )));
        }
        if existing.staging.is_none() && self.is_staged().await? {
            return Err(Error::invalid(format!(
                "{} stages its volumes; pass the staging path to ExistingMount::staged_at",
                self.driver
            )));
        }
        Ok(())
    }

    fn pod_info_attributes(&self) -> StringMap {
        if !self.csi_driver.spec.pod_info_on_mount {
            return StringMap::new();
        }
        let pod = self.job.pod;
        let is_ephemeral = !self.spec.is_persistent;
        let information = [
            ("pod.name", pod.name()),
            ("pod.namespace", pod.namespace()),
            ("pod.uid", pod.uid()),
            ("serviceAccount.name", pod.service_account()),
            ("ephemeral", &is_ephemeral.to_string()),
        ];
        to_map(information.map(|(key, value)| (format!("{KEY_PREFIX}{key}"), value)))
    }

    /// Requests the pod's service account tokens. The returned map has a single key, whose value is
    /// a JSON object that maps each audience to its token. As with the kubelet, a block volume gets
    /// no tokens.
    async fn fetch_tokens(&self) -> Result<StringMap, Error> {
        let requests = &self.csi_driver.spec.token_requests;
        if requests.is_empty() || self.spec.is_block() {
            return Ok(StringMap::new());
        }

        let mut tokens = BTreeMap::new();
        for request in requests {
            let token = self
                .job
                .cluster()?
                .request_token(self.job.pod, request)
                .await?;
            tokens.insert(&request.audience, token);
        }
        let json = serde_json::to_string(&tokens).map_err(Error::invalid)?;
        Ok(to_map([(
            format!("{KEY_PREFIX}serviceAccount.tokens"),
            json,
        )]))
    }

    /// Returns whether nodeplug should apply the pod's `fsGroup` to the volume, according to the
    /// CSIDriver's `fsGroupPolicy`.
    pub(super) fn should_apply_fs_group(&self) -> bool {
        // The files of an adopted volume already have their group, and are in use.
        let is_adopted = matches!(self.job.kind, JobKind::Adopt(_));
        if self.job.pod.fs_group().is_none()
            || is_adopted
            || self.spec.is_read_only
            || self.spec.is_block()
        {
            return false;
        }
        let is_single_node_mode = |mode| {
            matches!(
                mode,
                AccessMode::ReadWriteOnce | AccessMode::ReadWriteOncePod
            )
        };
        match self.csi_driver.spec.fs_group_policy.as_str() {
            "None" => false,
            "File" => true,
            _ if self.source.fs_type.is_empty() => false,
            _ => !self.spec.is_persistent || access_modes(self.spec).any(is_single_node_mode),
        }
    }
}

/// Returns how a volume is accessed, without a pod's mount group.
pub(super) fn access(spec: &Spec, source: &CsiSource) -> csi::Access {
    let access = if spec.is_block() {
        csi::Access::block()
    } else {
        csi::Access::file_system()
            .fs_type(&source.fs_type)
            .mount_flags(&spec.persistent_spec.mount_options)
    };
    // Only the first access mode is used.
    access.mode(access_modes(spec).next().unwrap_or_default())
}

fn access_modes(spec: &Spec) -> impl Iterator<Item = AccessMode> {
    let modes = spec.persistent_spec.access_modes.iter();
    modes.filter_map(|mode| mode.parse().ok())
}

pub(super) async fn fetch_secrets(
    job: &MountJob<'_>,
    reference: Option<&ObjectReference>,
) -> Result<StringMap, Error> {
    let Some(reference) = reference else {
        return Ok(StringMap::new());
    };

    let secret = job.cluster()?.read_secret(reference, job.pod).await?;
    let mut secrets = StringMap::new();
    for (key, value) in secret.data {
        let Ok(value) = String::from_utf8(value) else {
            return Err(Error::not_ready(format!(
                "the key {key} of the Secret {} is not valid UTF-8, which CSI requires",
                reference.name
            )));
        };
        secrets.insert(key, value);
    }
    Ok(secrets)
}

fn to_map<const N: usize>(pairs: [(impl Into<String>, impl Into<String>); N]) -> StringMap {
    StringMap::from(pairs.map(|(key, value)| (key.into(), value.into())))
}
