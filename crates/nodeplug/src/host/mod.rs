//! The [`Host`], which connects discovery, the lifecycle, the handlers and the registry. The
//! lifecycle is the state machine that decides what to do about each socket.
//!
//! ```text
//!   discovery ────────┐                 ┌──► registry
//!                     ├──► lifecycle ───┤
//!   kubelet_socket ───┘        ▲        └──► tasks ──► plugins and handlers
//!                              └── events ─────┘
//! ```
//!
//! | File                          | Contents                                            |
//! | ----------------------------- | --------------------------------------------------- |
//! | `run`                         | [`Host`]                                            |
//! | `builder`, `directories`      | the host's settings, and checks of its directories  |
//! | `event_loop`, `status`        | the data flow above, and a socket's registry entry  |
//! | `tasks`, `socket_state`       | a task for each action, and the state of a socket   |
//! | `handshake`, `monitor`        | the host's own calls to a plugin                    |
//! | `handshake_slots`             | the limit on concurrent handshakes                  |
//! | `endpoint_watch`              | detection of a replaced endpoint                    |
//! | `handlers`, `erased`, `guard` | the calls to a handler                              |
//! | `kubelet_socket`              | registration of device plugins that call `Register` |
//! | `csi_endpoints`               | registration of CSI drivers that have no registrar  |

mod builder;
mod csi_endpoints;
mod directories;
mod endpoint_watch;
mod erased;
mod event_loop;
mod guard;
mod handlers;
mod handshake;
mod handshake_slots;
mod kubelet_socket;
mod monitor;
mod run;
mod socket_state;
mod status;
mod tasks;

pub use builder::HostBuilder;
pub use directories::BuildError;
pub use run::Host;
