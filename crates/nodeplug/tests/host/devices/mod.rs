//! Device plugins.

mod allocation;
mod allocation_file;
mod changed_file;
mod fixture;
mod inventory;
mod kubelet_socket;
mod requests;
