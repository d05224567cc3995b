//! The deadline of each call, and the size limit of each reply.

use std::time::Duration;

/// The deadline for a server's first HTTP/2 frame.
pub const FIRST_FRAME_DEADLINE: Duration = Duration::from_secs(2);

/// The kubelet's deadline for `GetInfo`.
pub const KUBELET_GET_INFO_DEADLINE: Duration = Duration::from_secs(1);
/// The deadline for `GetInfo`. It is twice the kubelet's, since thousands of concurrent handshakes
/// may share one core.
pub const GET_INFO_DEADLINE: Duration = Duration::from_secs(2);
/// The deadline for `NotifyRegistrationStatus`. It is the same as the kubelet's.
pub const NOTIFY_DEADLINE: Duration = Duration::from_secs(5);

/// The deadline for every CSI call. It is the same as the kubelet's.
pub const CSI_DEADLINE: Duration = Duration::from_secs(120);

/// The deadline for `Register` on `kubelet.sock`. While it handles that call, the kubelet waits up
/// to 10 s to connect to the plugin's endpoint.
pub const REGISTER_DEADLINE: Duration = Duration::from_secs(15);
/// The deadline for `GetPreferredAllocation`. The kubelet sets none, but a deadline is needed
/// because other allocations of the same resource wait for this call.
pub const PREFERRED_ALLOCATION_DEADLINE: Duration = Duration::from_secs(10);
/// The deadline for `GetDevicePluginOptions`, `Allocate` and `PreStartContainer`. The kubelet uses
/// this value for `PreStartContainer`, and sets no deadline for the other two.
pub const DEVICE_DEADLINE: Duration = Duration::from_secs(30);

/// The deadline for every DRA call. It is the same as the kubelet's.
pub const DRA_DEADLINE: Duration = Duration::from_secs(45);

/// The size limit in bytes for small replies, which means every reply that none of the limits below
/// applies to.
pub const MAX_MESSAGE_BYTES: usize = 64 << 10;
/// gRPC's default size limit, which the kubelet uses for every message. This client uses it for the
/// replies to CSI volume calls and DRA calls.
pub const KUBELET_MAX_MESSAGE_BYTES: usize = 4 << 20;
/// The size limit in bytes for device plugin messages that list devices.
pub const MAX_DEVICE_MESSAGE_BYTES: usize = 16 << 20;
/// The maximum number of devices in one list. About this many fit in the kubelet's 4 MiB limit.
pub const MAX_DEVICES: usize = 250_000;
/// The maximum number of volumes, attributes and other entries in the reply to a CSI volume call.
pub const MAX_VOLUME_ENTRIES: usize = 100_000;
