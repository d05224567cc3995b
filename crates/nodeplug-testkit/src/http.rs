//! A client for the probes and metrics of a program under test.

use std::io::{self, Write};
use std::net::TcpStream;

/// Sends a GET request to a server that the test started, and returns the status and the body.
///
/// The status is 0 if the server does not respond, so a test can wait for a server that is still
/// starting.
pub fn http_get(address: &str, path: &str) -> (u16, String) {
    let response = exchange(address, path).unwrap_or_default();
    parse(&response).unwrap_or_default()
}

fn exchange(address: &str, path: &str) -> io::Result<String> {
    let mut stream = TcpStream::connect(address)?;
    // In HTTP/1.0 a body is not chunked, and it ends with the connection.
    write!(stream, "GET {path} HTTP/1.0\r\n\r\n")?;
    io::read_to_string(stream)
}

fn parse(response: &str) -> Option<(u16, String)> {
    let (head, body) = response.split_once("\r\n\r\n")?;
    let status = head.split(' ').nth(1)?;
    Some((status.parse().ok()?, body.to_owned()))
}
