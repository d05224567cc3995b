//! Reads the pages of `ListVolumes` and `ListSnapshots`.

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use nodeplug_wire::client::VolumeCall;
use nodeplug_wire::proto::csi::{
    ListSnapshotsRequest, ListSnapshotsResponse, ListVolumesRequest, ListVolumesResponse,
    list_volumes_response,
};

use super::access::Access;
use super::client::Client;
use super::error::Error;
use super::secrets::Secrets;
use super::snapshots::Snapshot;
use super::volume::Volume;

const PAGE_SIZE: i32 = 500;
/// Limits the pages of a list. Otherwise a driver that never stops returning page tokens would keep
/// the caller waiting forever.
const MAX_PAGES: usize = 2000;

impl Client {
    /// Calls `ListVolumes` for every page, and returns the volumes ordered by handle. A volume that
    /// is created or deleted meanwhile may make the driver skip another one.
    pub async fn list_volumes(&self) -> Result<Vec<Volume>, Error> {
        // A map, because two pages may have the same entry.
        let mut volumes = BTreeMap::new();
        let listing = self.visit_volumes(|entry| {
            let volume = entry
                .volume
                .map(|it| Volume::from_reply(it, Access::default()));
            volumes.extend(volume.map(|volume| (volume.handle.clone(), volume)));
            ControlFlow::Continue(())
        });
        listing.await?;
        Ok(volumes.into_values().collect())
    }

    /// Calls `ListSnapshots` for every page, and returns the snapshots ordered by handle. If
    /// `handle` is not empty, the driver lists only that snapshot.
    pub(crate) async fn list_snapshots(
        &self,
        handle: &str,
        secrets: &Secrets,
    ) -> Result<Vec<Snapshot>, Error> {
        let request = |starting_token| ListSnapshotsRequest {
            max_entries: PAGE_SIZE,
            starting_token,
            source_volume_id: String::new(),
            snapshot_id: handle.to_owned(),
            secrets: secrets.0.clone(),
        };
        let mut snapshots = BTreeMap::new();
        let listing = self.visit_pages(request, secrets, |page: ListSnapshotsResponse| {
            for snapshot in page.entries.into_iter().filter_map(|entry| entry.snapshot) {
                snapshots.insert(snapshot.snapshot_id.clone(), Snapshot::from_reply(snapshot));
            }
            page.next_token
        });
        listing.await?;
        Ok(snapshots.into_values().collect())
    }

    pub(super) async fn visit_volumes(
        &self,
        mut visit: impl FnMut(list_volumes_response::Entry) -> ControlFlow<()>,
    ) -> Result<(), Error> {
        let request = |starting_token| ListVolumesRequest {
            max_entries: PAGE_SIZE,
            starting_token,
        };
        let visit_page =
            |page: ListVolumesResponse| match page.entries.into_iter().try_for_each(&mut visit) {
                ControlFlow::Continue(()) => page.next_token,
                ControlFlow::Break(()) => String::new(),
            };
        self.visit_pages(request, &Secrets::none(), visit_page)
            .await
    }

    /// `request` builds the request for a token. `visit_page` returns the token of the next page, or
    /// an empty string to stop.
    async fn visit_pages<R: VolumeCall>(
        &self,
        request: impl Fn(String) -> R,
        secrets: &Secrets,
        mut visit_page: impl FnMut(R::Reply) -> String,
    ) -> Result<(), Error> {
        let controller = self.controller_service().await?;
        let mut token = String::new();
        for _ in 0..MAX_PAGES {
            token = visit_page(
                self.send_for_driver(&controller, request(token), secrets)
                    .await?,
            );
            if token.is_empty() {
                return Ok(());
            }
        }
        Err(self.final_error(format!("{} has more than {MAX_PAGES} pages", R::METHOD)))
    }
}
