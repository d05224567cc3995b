//! The client through which nodeplug makes every request to the API server.
//!
//! A [`Client`] sends JSON through any [`ApiClient`], so this module does not need kube. It adds
//! the deadlines, the size limits, the rate limit and the handling of "429 Too Many Requests".
//!
//! | To | Use |
//! | --- | --- |
//! | Read one object | [`Client::get`], [`Client::get_named`] |
//! | List objects, one page at a time | [`Client::list`] |
//! | Follow changes | [`Client::watch`], [`Cache`] |
//! | Create, update or delete an object | [`Client::send`] |
//!
//! Reads return any type that implements `Deserialize`, such as those of
//! [`objects`](crate::objects).
//!
//! ```
//! use nodeplug_kube::api::{Client, Error, paths};
//! use nodeplug_kube::objects::Node;
//!
//! async fn print_nodes(client: &Client) -> Result<(), Error> {
//!     let mut pages = client.list::<Node>(paths::NODES);
//!     while let Some(page) = pages.next().await? {
//!         for node in page {
//!             println!("{}", node.name());
//!         }
//!     }
//!     Ok(())
//! }
//! ```

mod client;
mod connection;
mod error;
mod list;
pub mod paths;
mod rate_limit;
#[cfg(test)]
mod tests;
mod throttle;
mod transport;
mod watch;

pub use client::Client;
pub use error::{Error, ErrorKind};
pub use list::Pages;
pub(crate) use throttle::Throttle;
pub use transport::ApiClient;
pub use watch::{Cache, Event, Selection, Watch};
