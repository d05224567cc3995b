//! Implements the CSI gRPC services on top of a [`Driver`]. Each of the three services has its own
//! file.

mod controller;
mod fields;
mod identity;
mod node;
mod pages;

use std::convert::Infallible;
use std::fmt;
use std::sync::Arc;
use std::task::{Context, Poll};

use nodeplug_wire::proto::csi::controller_server::ControllerServer;
use nodeplug_wire::proto::csi::identity_server::IdentityServer;
use nodeplug_wire::proto::csi::node_server::NodeServer;
use tonic::body::Body;
use tonic::codegen::{self, BoxFuture, http};

use super::driver::{Capability, Driver};

/// Exposes a [`Driver`] as CSI's Identity, Node and Controller services, for use with an
/// [`Endpoint`](crate::Endpoint). Clones share the driver.
pub struct Service<D>(Arc<Inner<D>>);

/// The shared state that implements the three gRPC services.
struct Inner<D> {
    name: String,
    version: String,
    driver: D,
}

impl<D: Driver> Service<D> {
    /// Creates the service. `name` is the driver's name, such as `disk.example.com`. `version` is
    /// the vendor version, in any format.
    pub fn new(name: impl Into<String>, version: impl Into<String>, driver: D) -> Self {
        Self(Arc::new(Inner {
            name: name.into(),
            version: version.into(),
            driver,
        }))
    }
}

impl<D: Driver> Inner<D> {
    fn has_capability(&self, capability: Capability) -> bool {
        self.driver.capabilities().contains(&capability)
    }

    /// `rpc_types` pairs each capability with its value in the protocol. Returns the values for the
    /// capabilities that the driver has.
    fn advertised_rpc_types<T: Copy>(&self, rpc_types: &[(Capability, T)]) -> Vec<T> {
        let supported = rpc_types
            .iter()
            .filter(|(capability, _)| self.has_capability(*capability));
        supported.map(|&(_, rpc_type)| rpc_type).collect()
    }
}

impl<D: Driver> codegen::Service<http::Request<Body>> for Service<D> {
    type Response = http::Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<Self::Response, Infallible>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        let inner = Arc::clone(&self.0);
        let path = request.uri().path();
        if path.starts_with("/csi.v1.Node/") {
            NodeServer::from_arc(inner).call(request)
        } else if path.starts_with("/csi.v1.Controller/") {
            ControllerServer::from_arc(inner).call(request)
        } else {
            // The Identity server returns `UNIMPLEMENTED` for any unknown path.
            IdentityServer::from_arc(inner).call(request)
        }
    }
}

impl<D> Clone for Service<D> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<D> fmt::Debug for Service<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Service")
            .field("name", &self.0.name)
            .finish_non_exhaustive()
    }
}
