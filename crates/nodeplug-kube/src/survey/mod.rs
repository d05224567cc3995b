//! Which drivers a cluster's nodes have, and which its pods need. Lists come in pages, and little of them is kept.

use std::collections::{BTreeMap, HashMap};

use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use k8s_openapi::api::storage::v1::CSINode;
use kube::api::ListParams;
use kube::core::Request;
use kube::{Client, ResourceExt};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::cluster::{Error, request as ask};
use crate::migration::{InTreePlugin, manifest_to_csi};

/// Is told the number of objects in each page.
pub type Progress<'a> = &'a (dyn Fn(usize) + Sync);

const NOT_ENDED: &str = "status.phase!=Succeeded,status.phase!=Failed";
const PAGE_SIZE: u32 = 500;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Source {
    InTree(InTreePlugin),
    /// In-tree, and with no translation.
    Malformed(InTreePlugin),
    Csi(String),
}

impl Source {
    /// `sources` is the spec of a PV or the volume of a pod, and `manifest` makes the object that has it.
    fn of(sources: &Value, manifest: impl FnOnce() -> Value) -> Option<Self> {
        match InTreePlugin::ALL
            .iter()
            .find(|plugin| !sources[plugin.volume_field()].is_null())
        {
            Some(&plugin) if manifest_to_csi(&manifest()).iter().all(Result::is_ok) => {
                Some(Self::InTree(plugin))
            }
            Some(&plugin) => Some(Self::Malformed(plugin)),
            None => Some(Self::Csi(sources["csi"]["driver"].as_str()?.into())),
        }
    }

    pub fn plugin(&self) -> Option<InTreePlugin> {
        if let Self::InTree(plugin) | Self::Malformed(plugin) = self {
            Some(*plugin)
        } else {
            None
        }
    }
}

/// One volume of a pod that is on a node and has not ended.
#[derive(Debug)]
pub struct Use {
    /// As `namespace/name`.
    pub pod: String,
    pub node: String,
    /// The PV's name, or else the pod's and the volume's.
    pub volume: String,
    pub source: Source,
}

/// Nodes that are alike in this are expected to run the same drivers.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Peers {
    os: String,
    control_plane: bool,
}

impl Peers {
    fn of(labels: &Value) -> Self {
        Self {
            os: labels["kubernetes.io/os"].to_string(),
            control_plane: labels["node-role.kubernetes.io/control-plane"].is_string(),
        }
    }
}

#[derive(Debug)]
pub struct Survey {
    pub nodes: BTreeMap<String, Option<CSINode>>,
    pub peers: HashMap<String, Peers>,
    pub in_tree_volumes: HashMap<InTreePlugin, usize>,
    pub uses: Vec<Use>,
}

impl Survey {
    pub async fn take(client: &Client, progress: Progress<'_>) -> Result<Self, Error> {
        let lister = Lister::new(client, progress);
        let (mut peers, mut csinodes) = (HashMap::new(), HashMap::new());
        let ((), (), (uses, in_tree_volumes)) = tokio::try_join!(
            lister.each("/api/v1/nodes", None, |node: Named| drop(
                peers.insert(node.metadata.name, Peers::of(&node.metadata.labels))
            )),
            lister.each(
                "/apis/storage.k8s.io/v1/csinodes",
                None,
                |mut csinode: CSINode| {
                    csinode.metadata.managed_fields = None;
                    csinodes.insert(csinode.name_any(), csinode);
                }
            ),
            lister.uses(),
        )?;
        let nodes = peers
            .keys()
            .map(|name| (name.clone(), csinodes.remove(name)))
            .collect();
        Ok(Self {
            nodes,
            peers,
            in_tree_volumes,
            uses,
        })
    }
}

/// The volumes on one node. Claims are read one by one, since a node's own identity may list none.
pub async fn uses_on(
    client: &Client,
    node: &str,
    progress: Progress<'_>,
) -> Result<Vec<Use>, Error> {
    let mut needs = Vec::new();
    Lister::new(client, progress)
        .each(
            "/api/v1/pods",
            Some(&format!("spec.nodeName={node},{NOT_ENDED}")),
            |pod: Pod| needs.extend(pod.needs()),
        )
        .await?;
    let resolve = async |need: Need| {
        let volume = match need.volume {
            Ok(volume) => Some(volume),
            Err((namespace, claim)) => claimed_volume(client, &namespace, &claim).await?,
        };
        Ok::<_, Error>(volume.map(|(volume, source)| Use {
            pod: need.pod,
            node: need.node,
            volume,
            source,
        }))
    };
    Ok(
        futures_util::future::try_join_all(needs.into_iter().map(resolve))
            .await?
            .into_iter()
            .flatten()
            .collect(),
    )
}

async fn claimed_volume(
    client: &Client,
    namespace: &str,
    claim: &str,
) -> Result<Option<(String, Source)>, Error> {
    let claim = ask(
        "read a claim",
        kube::Api::<PersistentVolumeClaim>::namespaced(client.clone(), namespace).get_opt(claim),
    )
    .await?;
    let Some(name) = claim.and_then(|claim| claim.spec?.volume_name) else {
        return Ok(None);
    };
    let volume =
        crate::cluster::get::<k8s_openapi::api::core::v1::PersistentVolume>(client, &name).await?;
    Ok(PersistentVolume::deserialize(json!(volume))
        .ok()
        .and_then(|volume| Some((name, volume.source()?))))
}

struct Lister<'a> {
    client: &'a Client,
    progress: Progress<'a>,
}

impl<'a> Lister<'a> {
    fn new(client: &'a Client, progress: Progress<'a>) -> Self {
        Self { client, progress }
    }

    /// Also counts the PVs of each in-tree plugin.
    async fn uses(&self) -> Result<(Vec<Use>, HashMap<InTreePlugin, usize>), Error> {
        let (mut by_claim, mut counts, mut pods) = (HashMap::new(), HashMap::new(), Vec::new());
        let selector = format!("spec.nodeName!=,{NOT_ENDED}");
        tokio::try_join!(
            self.each(
                "/api/v1/persistentvolumes",
                None,
                |volume: PersistentVolume| {
                    let Some(source) = volume.source() else {
                        return;
                    };
                    if let Some(plugin) = source.plugin() {
                        *counts.entry(plugin).or_default() += 1;
                    }
                    // A released volume still names its old claim, whose name may be in use again.
                    if let Some(claim) = Name::deserialize(&volume.spec["claimRef"])
                        .ok()
                        .filter(|_| !["Released", "Failed"].contains(&volume.status.phase.as_str()))
                    {
                        by_claim.insert(
                            (claim.namespace, claim.name),
                            (volume.metadata.name, source),
                        );
                    }
                }
            ),
            self.each("/api/v1/pods", Some(&selector), |pod: Pod| pods
                .extend(pod.needs())),
        )?;
        let resolve = |need: Need| {
            let (volume, source) = need
                .volume
                .or_else(|claim| by_claim.get(&claim).cloned().ok_or(()))
                .ok()?;
            Some(Use {
                pod: need.pod,
                node: need.node,
                volume,
                source,
            })
        };
        Ok((pods.into_iter().filter_map(resolve).collect(), counts))
    }

    async fn each<T: DeserializeOwned>(
        &self,
        path: &str,
        fields: Option<&str>,
        mut take: impl FnMut(T),
    ) -> Result<(), Error> {
        let mut params = ListParams {
            field_selector: fields.map(Into::into),
            ..ListParams::default().limit(PAGE_SIZE)
        };
        let what = path.rsplit('/').next().unwrap_or(path);
        loop {
            let request = if what == "nodes" {
                Request::new(path).list_metadata(&params)
            } else {
                Request::new(path).list(&params)
            };
            let answer = async {
                self.client
                    .request(request.map_err(kube::Error::BuildRequest)?)
                    .await
            };
            let page: Page<T> = ask(&format!("list {what}"), answer).await?;
            let items = page.items.unwrap_or_default();
            (self.progress)(items.len());
            items.into_iter().for_each(&mut take);
            params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                return Ok(());
            }
        }
    }
}

#[derive(Deserialize)]
struct Page<T> {
    items: Option<Vec<T>>,
    metadata: kube::core::ListMeta,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Name {
    name: String,
    namespace: String,
    labels: Value,
}

#[derive(Deserialize)]
struct Named {
    metadata: Name,
}

#[derive(Deserialize)]
struct PersistentVolume {
    metadata: Name,
    spec: Value,
    #[serde(default)]
    status: Phase,
}

impl PersistentVolume {
    fn source(&self) -> Option<Source> {
        Source::of(
            &self.spec,
            || json!({"kind": "PersistentVolume", "metadata": {"labels": self.metadata.labels}, "spec": self.spec}),
        )
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Phase {
    phase: String,
}

#[derive(Deserialize)]
struct Pod {
    metadata: Name,
    spec: PodSpec,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodSpec {
    node_name: String,
    volumes: Vec<Value>,
}

/// A [`Use`] whose claim may still have to be looked up.
struct Need {
    pod: String,
    node: String,
    volume: Result<(String, Source), (String, String)>,
}

impl Pod {
    fn needs(self) -> impl Iterator<Item = Need> {
        let (
            Name {
                name, namespace, ..
            },
            node,
        ) = (self.metadata, self.spec.node_name);
        self.spec.volumes.into_iter().filter_map(move |volume| {
            let (pod, volume_name) = (format!("{namespace}/{name}"), volume["name"].as_str()?);
            let source = Source::of(
                &volume,
                || json!({"kind": "Pod", "spec": {"volumes": [volume]}}),
            );
            let volume = match (
                source,
                volume["persistentVolumeClaim"]["claimName"].as_str(),
            ) {
                (Some(source), _) => Ok((format!("{pod}:{volume_name}"), source)),
                (_, Some(claim)) => Err((namespace.clone(), claim.into())),
                _ if volume["ephemeral"].is_object() => {
                    Err((namespace.clone(), format!("{name}-{volume_name}")))
                }
                _ => return None,
            };
            Some(Need {
                pod,
                node: node.clone(),
                volume,
            })
        })
    }
}
