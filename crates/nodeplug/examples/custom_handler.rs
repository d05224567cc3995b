//! Hosts plugins of a custom type: `cargo run -p nodeplug --example custom_handler -- DIR`.

use nodeplug::{Change, Handler, HandlerError, Host, Plugin, Reason};

/// Handles the plugins whose `GetInfo` returns the type `LoggerPlugin`.
struct LoggerHandler;

impl Handler for LoggerHandler {
    /// The host stores one `Instance` for each registered plugin, and passes it to `deregister`.
    /// Here it is the plugin's name.
    type Instance = String;

    async fn register(&self, plugin: &Plugin) -> Result<String, HandlerError> {
        if !plugin.versions().iter().any(|version| version == "v1") {
            // The host sends this message to the plugin.
            return Err(HandlerError::refused("a logger must support v1"));
        }
        Ok(plugin.name().to_owned())
    }

    async fn deregister(&self, name: String, reason: Reason) {
        println!("{name:?} was deregistered: {reason:?}");
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let dir = std::env::args().nth(1).ok_or("usage: custom_handler DIR")?;
    let host = Host::builder(dir)
        .handler("LoggerPlugin", LoggerHandler)
        .build()?;

    // Subscribing before the host runs means that no change is missed.
    let mut changes = host.registry().subscribe();
    tokio::spawn(async move {
        loop {
            if let Change::Updated(plugin) = changes.next().await {
                println!("{:?} is {}", plugin.path(), plugin.state());
            }
        }
    });

    let shutdown = async {
        let _ = tokio::signal::ctrl_c().await;
    };
    host.run(shutdown).await;
    Ok(())
}
