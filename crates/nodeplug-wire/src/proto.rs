//! Messages, clients and servers, generated from this crate's `.proto` files.
#![allow(missing_docs, reason = "generated code")]

/// The registration handshake, which is the same for every type of plugin.
pub mod registration {
    tonic::include_proto!("pluginregistration");

    /// The `type` of a CSI driver.
    pub const CSI_PLUGIN: &str = "CSIPlugin";
    /// The `type` of a device plugin.
    pub const DEVICE_PLUGIN: &str = "DevicePlugin";
    /// The `type` of a DRA driver.
    pub const DRA_PLUGIN: &str = "DRAPlugin";

    /// The gRPC header that marks a request as a probe. Servers that do not recognise the header
    /// ignore it.
    const PROBE_HEADER: &str = "nodeplug-probe";

    /// Creates a `GetInfo` request for a health check or a diagnostic tool. The request is marked
    /// so that the plugin does not mistake it for a call from its host.
    pub fn probe_request() -> tonic::Request<InfoRequest> {
        let mut request = tonic::Request::new(InfoRequest {});
        request.metadata_mut().insert(PROBE_HEADER, 1.into());
        request
    }

    /// Returns whether a request was created by [`probe_request`].
    pub fn is_probe(request: &tonic::Request<InfoRequest>) -> bool {
        request.metadata().contains_key(PROBE_HEADER)
    }
}

/// The subset of the Container Storage Interface (CSI) that nodeplug uses. It omits some calls,
/// such as `GetCapacity`. A server method that you do not implement returns
/// UNIMPLEMENTED.
pub mod csi {
    tonic::include_proto!("csi.v1");
}

/// The device plugin API.
pub mod device {
    tonic::include_proto!("v1beta1");

    /// The only version of the protocol.
    pub const VERSION: &str = "v1beta1";
    /// The `health` of a usable device.
    pub const HEALTHY: &str = "Healthy";
    /// The conventional `health` of an unusable device.
    pub const UNHEALTHY: &str = "Unhealthy";
    /// The name of the host's socket in the device plugin directory.
    pub const KUBELET_SOCKET: &str = "kubelet.sock";
}

/// The kubelet's API for Dynamic Resource Allocation (DRA) drivers.
pub mod dra {
    /// The `v1` service, for Kubernetes 1.34 and later. The `v1beta1` service uses these messages
    /// too.
    pub mod v1 {
        tonic::include_proto!("k8s.io.kubelet.pkg.apis.dra.v1");

        /// The entry for this service in a plugin's `supported_versions`.
        pub const VERSION: &str = "v1.DRAPlugin";
    }

    /// The service on which a driver reports the health of its devices.
    pub mod health {
        tonic::include_proto!("v1alpha1");
    }

    /// The `v1beta1` service, for Kubernetes 1.32 and later.
    pub mod v1beta1 {
        tonic::include_proto!("k8s.io.kubelet.pkg.apis.dra.v1beta1");

        /// The entry for this service in a plugin's `supported_versions`.
        pub const VERSION: &str = "v1beta1.DRAPlugin";
    }
}

/// The PodResources API, which tells programs on the node which devices each container has.
pub mod pod_resources {
    tonic::include_proto!("v1");

    /// The path of the API's socket in the host's root directory.
    pub const SOCKET: &str = "pod-resources/kubelet.sock";
}
