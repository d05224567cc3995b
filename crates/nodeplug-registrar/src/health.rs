//! The answers to Kubernetes' probes.

use std::io::ErrorKind;
use std::os::unix::fs::FileTypeExt;
use std::sync::Arc;

use nodeplug_sdk::Status;
use nodeplug_sdk::proto::registration::registration_client::RegistrationClient;
use nodeplug_wire::http_probe::Reply;
use nodeplug_wire::proto::registration::probe_request;
use tokio::sync::watch;

use crate::driver::{self, Driver};
use crate::options::Options;
use crate::supervisor::Standing;

pub(crate) async fn answer(
    path: String,
    options: Arc<Options>,
    standing: watch::Receiver<Standing>,
) -> Reply {
    let standing = standing.borrow().clone();
    let result = match path.as_str() {
        "/healthz" => own_socket(&options, standing).await,
        "/healthz/driver" => driver::probe(&options.driver_socket, options.timeout)
            .await
            .map_err(|reason| (500, reason)),
        "/readyz" => readiness(&options, standing)
            .await
            .map_err(|reason| (503, reason)),
        _ => Err((404, "try /healthz, /healthz/driver or /readyz".into())),
    };
    result.map_or_else(
        |(status, reason)| Reply::text(status, reason),
        |()| Reply::text(200, "ok"),
    )
}

/// As upstream: the registration socket answers with the driver's name. It says nothing of the kubelet or the driver.
async fn own_socket(options: &Options, standing: Standing) -> Result<(), (u16, String)> {
    let (name, _) = standing.ok_or((
        404,
        "there is no registration socket until the driver answers".into(),
    ))?;
    let path = options.registry.join(format!("{name}-reg.sock"));
    match path.metadata() {
        Ok(file) if file.file_type().is_socket() => {}
        Ok(_) => return Err((500, format!("{path:?} is not a socket"))),
        Err(error) => {
            return Err((
                if error.kind() == ErrorKind::NotFound {
                    404
                } else {
                    500
                },
                format!("{path:?}: {error}"),
            ));
        }
    }
    let ask = async {
        driver::call(
            "GetInfo",
            options.timeout,
            RegistrationClient::new(driver::dial(&path).await?).get_info(probe_request()),
        )
        .await
    };
    let found = ask.await.map_err(|reason| (500, reason))?.name;
    if found == name {
        Ok(())
    } else {
        Err((500, format!("{path:?} answers as {found:?}")))
    }
}

async fn readiness(options: &Options, standing: Standing) -> Result<(), String> {
    let driver = Driver::connect(&options.driver_socket, options.timeout)
        .await
        .err();
    let driver = driver.map(|reason| format!("the driver does not answer: {reason}"));
    let kubelet = match standing {
        Some((_, Status::Registered)) => None,
        Some((_, status)) => Some(format!("the kubelet has not confirmed: {status}")),
        None => Some("the kubelet has not confirmed".into()),
    };
    let missing = Vec::from_iter(driver.into_iter().chain(kubelet));
    if missing.is_empty() {
        Ok(())
    } else {
        Err(missing.join("; "))
    }
}
