//! Hosts plugins of a type of its own: `cargo run -p nodeplug --example custom_handler -- DIR`.

use nodeplug::{Change, Handler, HandlerError, Host, Plugin, Reason};

struct Loggers;

impl Handler for Loggers {
    type Instance = String;

    async fn register(&self, plugin: &Plugin) -> Result<String, HandlerError> {
        if !plugin.versions().iter().any(|version| version == "v1") {
            return Err(HandlerError::refused("a logger must support v1"));
        }
        Ok(plugin.name().to_owned())
    }

    async fn deregister(&self, name: String, reason: Reason) {
        println!("{name:?} left: {reason:?}");
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let dir = std::env::args().nth(1).ok_or("usage: custom_handler DIR")?;
    let host = Host::builder(dir)
        .handler("LoggerPlugin", Loggers)
        .build()?;

    let mut changes = host.registry().subscribe();
    tokio::spawn(async move {
        loop {
            if let Change::Updated(plugin) = changes.next().await {
                println!("{:?} is {}", plugin.path(), plugin.state());
            }
        }
    });

    host.run(async { drop(tokio::signal::ctrl_c().await) })
        .await;
    Ok(())
}
