//! Messages, clients and servers, generated from this crate's `.proto` files.
#![allow(missing_docs, reason = "generated code")]

/// The handshake that every type of plugin goes through.
pub mod registration {
    tonic::include_proto!("pluginregistration");

    /// The `type` of a CSI driver.
    pub const CSI_PLUGIN: &str = "CSIPlugin";
    /// The `type` of a device plugin.
    pub const DEVICE_PLUGIN: &str = "DevicePlugin";
    /// The `type` of a DRA driver.
    pub const DRA_PLUGIN: &str = "DRAPlugin";

    /// Marks a request as a probe. Servers that do not know the header ignore it.
    const PROBE_HEADER: &str = "nodeplug-probe";

    /// A `GetInfo` from a health check or a diagnosis, which a plugin should not take for a call
    /// from its host.
    #[doc(hidden)]
    pub fn probe_request() -> tonic::Request<InfoRequest> {
        let mut request = tonic::Request::new(InfoRequest {});
        request.metadata_mut().insert(PROBE_HEADER, 1.into());
        request
    }

    /// Whether a request came from [`probe_request`].
    #[doc(hidden)]
    pub fn is_probe(request: &tonic::Request<InfoRequest>) -> bool {
        request.metadata().contains_key(PROBE_HEADER)
    }
}

/// The calls of the Container Storage Interface that registration needs.
pub mod csi {
    tonic::include_proto!("csi.v1");
}

/// CSI's services with the calls for volumes. This is for nodeplug's own crates.
#[doc(hidden)]
pub mod csi_volumes {
    tonic::include_proto!("volumes/csi.v1");
}

/// Device plugins.
pub mod device {
    tonic::include_proto!("v1beta1");

    /// The only version of the protocol.
    pub const VERSION: &str = "v1beta1";
    /// The `health` of a usable device.
    pub const HEALTHY: &str = "Healthy";
    /// The usual `health` of any other device.
    pub const UNHEALTHY: &str = "Unhealthy";
    /// The name of the host's socket in the device plugin directory.
    pub const KUBELET_SOCKET: &str = "kubelet.sock";
}

/// Dynamic resource allocation.
pub mod dra {
    /// The service of Kubernetes 1.34 and later, and the messages of both services.
    pub mod v1 {
        tonic::include_proto!("k8s.io.kubelet.pkg.apis.dra.v1");

        /// How a plugin lists this service among its versions.
        pub const VERSION: &str = "v1.DRAPlugin";
    }

    /// The service of Kubernetes 1.32 and later.
    pub mod v1beta1 {
        tonic::include_proto!("k8s.io.kubelet.pkg.apis.dra.v1beta1");

        /// How a plugin lists this service among its versions.
        pub const VERSION: &str = "v1beta1.DRAPlugin";
    }
}
