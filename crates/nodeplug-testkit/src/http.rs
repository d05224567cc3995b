//! A client for the probes and metrics of a program under test.

use std::io::{self, Write};
use std::net::TcpStream;

/// The status and body of `path` on a server that the test started, or status 0 if nothing answers.
pub fn http_get(address: &str, path: &str) -> (u16, String) {
    let exchange = || {
        let mut stream = TcpStream::connect(address).ok()?;
        write!(stream, "GET {path} HTTP/1.0\r\n\r\n").ok()?;
        let response = io::read_to_string(stream).ok()?;
        Some((
            response.split(' ').nth(1)?.parse().ok()?,
            response.split_once("\r\n\r\n")?.1.to_owned(),
        ))
    };
    exchange().unwrap_or_default()
}
