//! Listens on a TCP address. The address is parsed as Go parses it, because existing Kubernetes
//! manifests were written for Go programs.

use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use rustix::net::sockopt::set_ipv6_v6only;
use tokio::net::{TcpListener, TcpSocket, lookup_host};

/// The listen backlog. This is the value that Tokio uses.
const BACKLOG: u32 = 1024;

/// Listens on `host:port`.
///
/// An empty host, `0.0.0.0` and `[::]` all mean every interface, over both IPv4 and IPv6, because
/// the kubelet may probe a pod over either. If a host name resolves to several addresses, an IPv4
/// address is preferred.
///
/// Dropping the future cancels the attempt.
///
/// # Errors
///
/// Returns an error if the address is malformed, does not belong to this machine, or is in use.
pub async fn bind(address: &str) -> io::Result<TcpListener> {
    let (host, port) = split_host_port(address).map_err(invalid_input_error)?;
    if host.is_empty() {
        return bind_all_interfaces(port).await;
    }

    let found = lookup_host((host, port)).await?.map(unmap_ipv4);
    match found.min_by_key(SocketAddr::is_ipv6) {
        Some(address) if address.ip().is_unspecified() => bind_all_interfaces(port).await,
        Some(address) => TcpListener::bind(address).await,
        None => Err(invalid_input_error("the host name resolves to no address")),
    }
}

fn split_host_port(address: &str) -> Result<(&str, u16), &'static str> {
    let Some((host, port)) = address.rsplit_once(':') else {
        return Err("write it as HOST:PORT, or as :PORT for every interface");
    };
    let host = match host
        .strip_prefix('[')
        .and_then(|rest| rest.strip_suffix(']'))
    {
        Some(host) => host,
        None if host.contains([':', '[', ']']) => {
            return Err("write it as HOST:PORT, with no scheme, and an IPv6 host in brackets");
        }
        None => host,
    };
    let port = match port {
        "" => 0,
        "http" => 80,
        "https" => 443,
        _ => port
            .parse()
            .map_err(|_| "the port must be a number up to 65535")?,
    };
    Ok((host, port))
}

/// Converts an IPv4-mapped address, such as `::ffff:127.0.0.1`, to the IPv4 address.
fn unmap_ipv4(mut address: SocketAddr) -> SocketAddr {
    address.set_ip(address.ip().to_canonical());
    address
}

async fn bind_all_interfaces(port: u16) -> io::Result<TcpListener> {
    // A node may have no IPv6 at all.
    let Ok(socket) = TcpSocket::new_v6() else {
        return TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)).await;
    };
    // Without this option, a sysctl on the node determines whether the socket also accepts IPv4
    // clients.
    set_ipv6_v6only(&socket, false)?;
    socket.set_reuseaddr(true)?;
    socket.bind((Ipv6Addr::UNSPECIFIED, port).into())?;
    socket.listen(BACKLOG)
}

fn invalid_input_error(reason: &str) -> io::Error {
    io::Error::new(ErrorKind::InvalidInput, reason)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_address_form_that_go_accepts_is_parsed() {
        assert_eq!(split_host_port(":9809"), Ok(("", 9809)));
        assert_eq!(split_host_port("localhost:"), Ok(("localhost", 0)));
        assert_eq!(split_host_port("[::]:http"), Ok(("::", 80)));
        assert_eq!(split_host_port("[fe80::1%eth0]:1"), Ok(("fe80::1%eth0", 1)));
    }

    #[test]
    fn addresses_that_go_rejects_are_rejected() {
        for address in ["9809", "::1:1", "[::1]", "http://a:1", ":65536", ":-1"] {
            assert!(split_host_port(address).is_err(), "{address}");
        }
    }

    #[tokio::test]
    async fn a_name_and_a_mapped_address_listen_on_ipv4() {
        for address in ["localhost:0", "[::ffff:127.0.0.1]:0"] {
            let bound = bind(address).await.unwrap().local_addr().unwrap();
            assert_eq!(bound.ip(), Ipv4Addr::LOCALHOST, "{address}");
        }
    }
}
