//! The [`Host`], which joins discovery, the lifecycle, the handlers and the registry.
//!
//! ```text
//!   discovery ────────┐                 ┌──► registry
//!                     ├──► lifecycle ───┤
//!   kubelet_socket ───┘        ▲        └──► tasks ──► plugins and handlers
//!                              └── events ─────┘
//! ```
//!
//! | File                          | Holds                                                  |
//! | ----------------------------- | ------------------------------------------------------ |
//! | `run`                         | [`Host`]                                               |
//! | `builder`, `directories`      | its settings, and the checks of its directories        |
//! | `event_loop`, `status`        | the arrows above, and the registry's entry of a socket |
//! | `tasks`                       | a task for each action of the lifecycle                |
//! | `handshake`, `monitor`        | the host's own calls on a plugin                       |
//! | `handshake_slots`             | the limit on handshakes in flight                      |
//! | `endpoint_watch`              | what shows that an endpoint has been replaced          |
//! | `handlers`, `erased`, `guard` | the calls to a handler                                 |
//! | `kubelet_socket`              | the way in for device plugins that call `Register`     |
//! | `csi_endpoints`               | the way in for CSI drivers that have no registrar      |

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
mod resources;
mod run;
mod status;
mod tasks;

pub use builder::HostBuilder;
pub use directories::BuildError;
pub use run::Host;
