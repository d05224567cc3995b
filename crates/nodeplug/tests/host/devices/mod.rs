//! Device plugins.

mod allocation;
mod allocation_file;
mod fixture;
mod inventory;
mod kubelet_socket;
