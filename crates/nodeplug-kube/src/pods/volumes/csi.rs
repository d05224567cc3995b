//! Mounts a pod's CSI volume. It collects the same request parameters as the kubelet, and has the
//! volume manager publish the volume.

use std::collections::BTreeMap;
use std::path::PathBuf;

use nodeplug::csi::{self, AccessMode};
use nodeplug::volume::pod::Publication;
use serde::Serialize;
use serde_json::Value;

use super::job::{Job, Mounted};
use super::source::Spec;
use super::{attachment, in_use, ownership, paths};
use crate::pods::cluster::Object;
use crate::pods::error::Error;
use crate::pods::json::{self, items, text};
use crate::pods::record::{Plugin, VolumeRecord};

const KEY_PREFIX: &str = "csi.storage.k8s.io/";

type Map = BTreeMap<String, String>;

/// A CSI volume, together with the settings from its driver's CSIDriver object.
struct Volume<'a> {
    job: &'a Job<'a>,
    spec: &'a Spec,
    source: &'a Value,
    driver: &'a str,
    handle: String,
    /// The CSIDriver's spec, or null if the driver has no CSIDriver object.
    settings: Value,
}

/// One entry in the JSON map of a pod's service account tokens. The fields are in the same order as
/// the kubelet's.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Token {
    token: Value,
    expiration_timestamp: Value,
}

pub(super) async fn mount(job: &Job<'_>, spec: &Spec) -> Result<Mounted, Error> {
    let volume = job.cancellable(Volume::read(job, spec)).await?;
    let record = volume.record()?;
    job.record_intent(&record).await?;
    let publication = job.cancellable(volume.publication(&record)).await?;

    job.set_step(format!("waiting for {}", volume.driver));
    job.record_if_repair(&record).await?;
    let published = job.shared.parts.volumes.mount_for_pod(publication).await;
    let published = published.map_err(Error::from_volume)?;

    let mut warnings = Vec::from_iter(published.mount.warning().map(String::from));
    if !published.sets_mount_group && volume.should_apply_fs_group() {
        warnings.extend(ownership::apply(job, &record.path, ownership::OnUnreadable::Fail).await?);
    }
    Ok(Mounted { record, warnings })
}

impl<'a> Volume<'a> {
    async fn read(job: &'a Job<'a>, spec: &'a Spec) -> Result<Self, Error> {
        let source = &spec.fields["csi"];
        let driver = text(&source["driver"]);
        let object = job.cluster()?.find(Object::CsiDriver(driver)).await?;
        let handle = if spec.is_persistent {
            text(&source["volumeHandle"]).to_owned()
        } else {
            paths::inline_handle(job.pod.uid(), &spec.name)
        };

        let volume = Self {
            job,
            spec,
            source,
            driver,
            handle,
            settings: object.unwrap_or_default()["spec"].clone(),
        };
        volume.check_registered().await?;
        volume.check_csi_driver_not_deleted()?;
        volume.check_lifecycle()?;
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
        Err(Error::retryable(reason))
    }

    /// Returns an error if the CSIDriver of a republished volume has disappeared.
    ///
    /// The CSIDriver object is briefly missing while a driver is being reinstalled. Its volumes
    /// must not fall back to the default settings then, because that would stop their republishing.
    fn check_csi_driver_not_deleted(&self) -> Result<(), Error> {
        let pod = self.job.shared.records.get(self.job.pod.uid());
        let known = pod.as_ref().and_then(|pod| pod.volumes.get(self.job.name));
        if self.settings.is_null() && known.is_some_and(VolumeRecord::needs_republishing) {
            let name = Object::CsiDriver(self.driver);
            return Err(Error::retryable(format!(
                "{name} no longer exists; create it"
            )));
        }
        Ok(())
    }

    /// Adds a hint to an attachment error if the driver has no CSIDriver object. Such a driver is
    /// assumed to require attachment, which is seldom intended.
    fn add_attachment_hint(&self, error: Error) -> Error {
        if !self.settings.is_null() {
            return error;
        }
        let name = Object::CsiDriver(self.driver);
        error.context(format!(
            "{name} does not exist, so the volume has to be attached (if the driver does not \
             attach volumes, create a CSIDriver with attachRequired: false)"
        ))
    }

    fn lifecycle(&self) -> &'static str {
        if self.spec.is_persistent {
            "Persistent"
        } else {
            "Ephemeral"
        }
    }

    fn check_lifecycle(&self) -> Result<(), Error> {
        let (name, lifecycle) = (Object::CsiDriver(self.driver), self.lifecycle());
        let modes = items(&self.settings["volumeLifecycleModes"]);
        if modes.contains(&lifecycle.into()) || (modes.is_empty() && self.spec.is_persistent) {
            return Ok(());
        }
        Err(if self.settings.is_null() {
            Error::retryable(format!(
                "{name} does not exist, and an inline volume needs it"
            ))
        } else {
            Error::permanent(format!(
                "{name} lacks {lifecycle} in its volumeLifecycleModes"
            ))
        })
    }

    fn record(&self) -> Result<VolumeRecord, Error> {
        let (root, uid) = (&self.job.shared.settings.root, self.job.pod.uid());
        let name = &self.spec.name;
        let path = if self.spec.is_block() {
            paths::block_target(root, uid, name)?
        } else {
            paths::volume_dir(root, uid, paths::CSI_PLUGIN, name)?.join("mount")
        };
        let unique_name = paths::csi_unique_name(self.driver, &self.handle);
        let is_attached = self.spec.is_persistent && self.settings["attachRequired"] != false;

        Ok(VolumeRecord {
            driver: self.driver.to_owned(),
            path,
            plugin: Plugin::Csi {
                volume: paths::managed_name(&unique_name),
                owner: format!("{uid}/{name}"),
                block: self.spec.is_block(),
                republish: self.settings["requiresRepublish"] == true && !self.spec.is_block(),
            },
            in_use_as: is_attached.then_some(unique_name),
            ready: false,
            fs_group_pending: false,
        })
    }

    async fn publication(&self, record: &VolumeRecord) -> Result<Publication, Error> {
        let node = &self.job.cluster()?.node_name;
        let attachment_name = paths::attachment_name(&self.handle, self.driver, node);
        let mut publish_context = Map::new();
        if let Some(unique_name) = &record.in_use_as {
            in_use::add(self.job.shared, unique_name).await?;
            let waiting = attachment::wait(self.job, unique_name, Some(&attachment_name));
            let attached = waiting
                .await
                .map_err(|error| self.add_attachment_hint(error))?;
            publish_context = attached.context;
        }

        // Fetch these after the wait, so that the tokens do not age during it.
        let (stage_secrets, mut publish_secrets, tokens) = tokio::try_join!(
            self.secrets("nodeStageSecretRef"),
            self.secrets("nodePublishSecretRef"),
            self.tokens(),
        )?;
        let mut pod_context = self.pod_information();
        if self.settings["serviceAccountTokenInSecrets"] == true {
            publish_secrets.extend(tokens);
        } else {
            pod_context.extend(tokens);
        }

        let unique_name = paths::csi_unique_name(self.driver, &self.handle);
        Ok(Publication {
            name: paths::managed_name(&unique_name),
            owner: format!("{}/{}", self.job.pod.uid(), self.spec.name),
            driver: self.driver.to_owned(),
            volume: self.csi_volume(),
            target: record.path.clone(),
            is_read_only: self.spec.is_read_only,
            staging: self.staging()?,
            publish_context,
            pod_context,
            stage_secrets: stage_secrets.into_iter().collect(),
            publish_secrets: publish_secrets.into_iter().collect(),
            description: to_map([
                ("driverName", self.driver),
                ("volumeHandle", &self.handle),
                ("specVolID", &self.spec.name),
                ("nodeName", node),
                ("volumeLifecycleMode", self.lifecycle()),
                ("attachmentID", &attachment_name),
            ]),
        })
    }

    fn staging(&self) -> Result<Option<PathBuf>, Error> {
        let root = &self.job.shared.settings.root;
        if !self.spec.is_persistent {
            Ok(None)
        } else if self.spec.is_block() {
            paths::block_staging(root, &self.spec.name).map(Some)
        } else {
            paths::staging(root, self.driver, &self.handle).map(Some)
        }
    }

    fn csi_volume(&self) -> csi::Volume {
        let mut access = csi::Access::block();
        if !self.spec.is_block() {
            access = csi::Access::file_system()
                .fs_type(text(&self.source["fsType"]))
                .mount_flags(items(&self.spec.fields["mountOptions"]).iter().map(text));
            if let Some(group) = self.job.pod.fs_group() {
                access = access.mount_group(group);
            }
        }
        // Only the first access mode is used.
        let mode = self.access_modes().next().unwrap_or_default();

        let mut volume = csi::Volume::new(&self.handle, access.mode(mode));
        for (key, value) in json::map(&self.source["volumeAttributes"]) {
            volume = volume.attribute(key, value);
        }
        volume
    }

    fn access_modes(&self) -> impl Iterator<Item = AccessMode> {
        let modes = items(&self.spec.fields["accessModes"]).iter();
        modes.filter_map(|mode| text(mode).parse().ok())
    }

    async fn secrets(&self, field: &str) -> Result<Map, Error> {
        let reference = &self.source[field];
        if reference.is_null() {
            return Ok(Map::new());
        }

        let secret = self.job.cluster()?.secret(reference, self.job.pod).await?;
        let mut secrets = Map::new();
        for (key, value) in secret.data {
            let Ok(value) = String::from_utf8(value) else {
                return Err(Error::retryable(format!(
                    "the key {key} of the Secret {} is not valid UTF-8, which CSI requires",
                    text(&reference["name"])
                )));
            };
            secrets.insert(key, value);
        }
        Ok(secrets)
    }

    fn pod_information(&self) -> Map {
        if self.settings["podInfoOnMount"] != true {
            return Map::new();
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

    /// Returns a map with a single key, whose value is the JSON of each audience's token. As with
    /// the kubelet, a block volume gets no tokens.
    async fn tokens(&self) -> Result<Map, Error> {
        let requests = items(&self.settings["tokenRequests"]);
        if requests.is_empty() || self.spec.is_block() {
            return Ok(Map::new());
        }

        let mut tokens = BTreeMap::new();
        for request in requests {
            let status = self.job.cluster()?.token(self.job.pod, request).await?;
            let token = Token {
                token: status["token"].clone(),
                expiration_timestamp: status["expirationTimestamp"].clone(),
            };
            tokens.insert(text(&request["audience"]), token);
        }
        let json = serde_json::to_string(&tokens).map_err(Error::permanent)?;
        Ok(to_map([(
            format!("{KEY_PREFIX}serviceAccount.tokens"),
            json,
        )]))
    }

    /// Returns whether nodeplug should apply the pod's `fsGroup` to the volume, according to the
    /// CSIDriver's `fsGroupPolicy`.
    fn should_apply_fs_group(&self) -> bool {
        if self.spec.is_read_only || self.spec.is_block() {
            return false;
        }
        let is_for_one_node = |mode| {
            matches!(
                mode,
                AccessMode::ReadWriteOnce | AccessMode::ReadWriteOncePod
            )
        };
        match text(&self.settings["fsGroupPolicy"]) {
            "None" => false,
            "File" => true,
            _ if text(&self.source["fsType"]).is_empty() => false,
            _ => !self.spec.is_persistent || self.access_modes().any(is_for_one_node),
        }
    }
}

fn to_map<const N: usize>(pairs: [(impl Into<String>, impl Into<String>); N]) -> Map {
    Map::from(pairs.map(|(key, value)| (key.into(), value.into())))
}
