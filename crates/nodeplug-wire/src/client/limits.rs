//! The deadline of each call, and the size limit of each reply.

use std::time::Duration;

/// For a server's first HTTP/2 frame.
pub const HANDSHAKE_DEADLINE: Duration = Duration::from_secs(2);

/// What the kubelet gives `GetInfo`.
pub const KUBELET_GET_INFO_DEADLINE: Duration = Duration::from_secs(1);
/// Twice the kubelet's, since thousands of handshakes may share one core.
pub const GET_INFO_DEADLINE: Duration = Duration::from_secs(2);
/// For `NotifyRegistrationStatus`, as with the kubelet.
pub const NOTIFY_DEADLINE: Duration = Duration::from_secs(5);

/// For every CSI call, as with the kubelet.
pub const CSI_DEADLINE: Duration = Duration::from_secs(120);

/// For `Register` on `kubelet.sock`, inside which the kubelet waits up to 10 s for the endpoint.
pub const REGISTER_DEADLINE: Duration = Duration::from_secs(15);
/// For `GetPreferredAllocation`. The kubelet sets no deadline, but other allocations of the
/// resource wait for this.
pub const PREFERENCE_DEADLINE: Duration = Duration::from_secs(10);
/// For a device plugin's other calls. The kubelet gives this to `PreStartContainer`, and sets none
/// for the rest.
pub const DEVICE_DEADLINE: Duration = Duration::from_secs(30);

/// For every DRA call, as with the kubelet.
pub const DRA_DEADLINE: Duration = Duration::from_secs(45);

/// For every message that is not about volumes and does not list devices.
pub const MAX_MESSAGE: usize = 64 << 10;
/// gRPC's default, which the kubelet keeps for every message. Replies about volumes have it too.
pub const KUBELET_MAX_MESSAGE: usize = 4 << 20;
/// For a device plugin's messages that list devices.
pub const MAX_DEVICE_MESSAGE: usize = 16 << 20;
/// For the devices in one list. That is about what fits into the kubelet's 4 MiB.
pub const MAX_DEVICES: usize = 250_000;
/// For the volumes, attributes and other entries in one reply about volumes.
pub const MAX_VOLUME_ENTRIES: usize = 100_000;
