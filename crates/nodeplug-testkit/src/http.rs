//! A minimal HTTP client for the programs under test.
//!
//! It speaks HTTP/1.0, where a body is not chunked and ends with the connection.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixStream;
use std::path::Path;

use serde_json::Value;

/// Sends a GET request to a server that the test started, and returns the status and the body.
///
/// The status is 0 if the server does not respond, so a test can wait for a server that is still
/// starting.
pub fn http_get(address: &str, path: &str) -> (u16, String) {
    let stream = send_get(address, path).ok();
    stream.and_then(read_http_response).unwrap_or_default()
}

fn send_get(address: &str, path: &str) -> io::Result<TcpStream> {
    let mut stream = TcpStream::connect(address)?;
    write!(stream, "GET {path} HTTP/1.0\r\n\r\n")?;
    Ok(stream)
}

/// Sends a POST request to a Unix socket, and does not wait for the response.
///
/// Pass the returned connection to [`read_http_response`], or drop it to abandon the request.
pub fn http_post(socket: &Path, route: &str, body: &Value) -> UnixStream {
    let mut stream = UnixStream::connect(socket).unwrap();
    let body = body.to_string();
    let headers = format!(
        "Content-Type: application/json\r\nContent-Length: {}",
        body.len()
    );
    let request = format!("POST {route} HTTP/1.0\r\n{headers}\r\n\r\n{body}");
    stream.write_all(request.as_bytes()).unwrap();
    stream
}

/// Reads a response, and returns its status and its body. Returns `None` if the connection fails or
/// closes without a response.
pub fn read_http_response(connection: impl Read) -> Option<(u16, String)> {
    let response = io::read_to_string(connection).ok()?;
    let (head, body) = response.split_once("\r\n\r\n")?;
    let status = head.split(' ').nth(1)?;
    Some((status.parse().ok()?, body.to_owned()))
}
