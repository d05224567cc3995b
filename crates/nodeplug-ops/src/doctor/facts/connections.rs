//! Finds the Unix sockets that a process is connected to, the same way as `ss -x`.
//!
//! The kubelet keeps a connection open to each registered device plugin, and since 1.34 to each DRA
//! driver. `/proc` does not show a socket's peer, so this uses the kernel's `sock_diag` interface.

use std::collections::HashSet;
use std::io;

use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};

// From linux/netlink.h, linux/sock_diag.h and linux/unix_diag.h.
const SOCK_DIAG_BY_FAMILY: u16 = 20;
const NLMSG_DONE: u16 = 3;
const NLM_F_REQUEST_DUMP: u16 = 0x301;
const UDIAG_SHOW_VFS_AND_PEER: u32 = 0x6;
const UNIX_DIAG_VFS: u16 = 1;
const UNIX_DIAG_PEER: u16 = 2;
const HEADER_SIZE: usize = 16;
const REQUEST_SIZE: u32 = 40;
/// The size of `unix_diag_msg`, which has the socket's inode at offset 4.
const SOCKET_SIZE: usize = 16;
/// The kernel sends at most 32 KiB at a time.
const BUFFER_SIZE: usize = 64 << 10;

/// The Unix sockets of our network namespace.
pub(crate) struct UnixSockets(Vec<UnixSocket>);

#[derive(Default)]
struct UnixSocket {
    inode: u32,
    peer: Option<u32>,
    /// The inode of the socket's file. An accepted connection has the same file as its listener.
    file: Option<u32>,
}

/// The socket files that one process has a connection to.
#[derive(Debug, Default)]
pub(crate) struct Connections(HashSet<u32>);

impl Connections {
    pub(crate) fn include(&self, file_inode: u64) -> bool {
        // The kernel reports only the low 32 bits of the inode.
        self.0.contains(&(file_inode as u32))
    }

    #[cfg(test)]
    pub(crate) fn to(file_inodes: &[u32]) -> Self {
        Self(file_inodes.iter().copied().collect())
    }
}

impl UnixSockets {
    pub(crate) fn list() -> io::Result<Self> {
        let socket = net::socket_with(
            AddressFamily::NETLINK,
            SocketType::DGRAM,
            SocketFlags::CLOEXEC,
            Some(netlink::SOCK_DIAG),
        )?;
        net::send(&socket, &request(), SendFlags::empty())?;

        let mut sockets = Vec::new();
        let mut buffer = vec![0; BUFFER_SIZE];
        loop {
            let (length, _) = net::recv(&socket, &mut buffer[..], RecvFlags::empty())?;
            match parse_batch(&buffer[..length], &mut sockets) {
                Some(Batch::More) => {}
                Some(Batch::Last) => return Ok(Self(sockets)),
                None => return Err(io::Error::other("this kernel does not list Unix sockets")),
            }
        }
    }

    /// Returns the connections of the process that owns the sockets `own`. Returns `None` if the
    /// process is in another network namespace.
    pub(crate) fn connections_of(&self, own: &HashSet<u64>) -> Option<Connections> {
        if !self
            .0
            .iter()
            .any(|socket| own.contains(&socket.inode.into()))
        {
            return None;
        }

        // Both ends of a connection are in the network namespace of the process that connected.
        let mut files = HashSet::new();
        for socket in &self.0 {
            if let (Some(peer), Some(file)) = (socket.peer, socket.file)
                && own.contains(&peer.into())
            {
                files.insert(file);
            }
        }
        Some(Connections(files))
    }
}

/// Builds the request: an `nlmsghdr`, followed by a `unix_diag_req` for all sockets.
fn request() -> Vec<u8> {
    let (sequence_and_port, protocol_and_padding, inode, cookie) = ([0; 8], [0; 3], [0; 4], [0; 8]);
    let all_states = u32::MAX.to_ne_bytes();
    let parts: [&[u8]; 10] = [
        &REQUEST_SIZE.to_ne_bytes(),
        &SOCK_DIAG_BY_FAMILY.to_ne_bytes(),
        &NLM_F_REQUEST_DUMP.to_ne_bytes(),
        &sequence_and_port,
        &[AddressFamily::UNIX.as_raw() as u8],
        &protocol_and_padding,
        &all_states,
        &inode,
        &UDIAG_SHOW_VFS_AND_PEER.to_ne_bytes(),
        &cookie,
    ];
    parts.concat()
}

enum Batch {
    More,
    Last,
}

/// Appends the sockets of one netlink datagram. Returns `None` for an error message, and for
/// anything else that is not a list of sockets.
fn parse_batch(mut batch: &[u8], sockets: &mut Vec<UnixSocket>) -> Option<Batch> {
    while !batch.is_empty() {
        let length = u32_at(batch, 0)? as usize;
        let body = batch.get(HEADER_SIZE..length)?;
        match u16_at(batch, 4)? {
            SOCK_DIAG_BY_FAMILY => sockets.push(parse_socket(body)?),
            NLMSG_DONE if u32_at(body, 0)? == 0 => return Some(Batch::Last),
            _ => return None,
        }
        batch = after(batch, length);
    }
    Some(Batch::More)
}

fn parse_socket(body: &[u8]) -> Option<UnixSocket> {
    let mut socket = UnixSocket {
        inode: u32_at(body, 4)?,
        ..UnixSocket::default()
    };

    // An attribute consists of its length, its type and its value.
    let mut attributes = body.get(SOCKET_SIZE..)?;
    while !attributes.is_empty() {
        let length = usize::from(u16_at(attributes, 0)?);
        let value = attributes.get(4..length)?;
        match u16_at(attributes, 2)? {
            UNIX_DIAG_VFS => socket.file = u32_at(value, 0),
            UNIX_DIAG_PEER => socket.peer = u32_at(value, 0),
            _ => {}
        }
        attributes = after(attributes, length);
    }
    Some(socket)
}

/// Returns the bytes that follow a message or an attribute. Both are padded to 4 bytes.
fn after(bytes: &[u8], length: usize) -> &[u8] {
    bytes.get(length.next_multiple_of(4)..).unwrap_or_default()
}

fn u16_at(bytes: &[u8], offset: usize) -> Option<u16> {
    Some(u16::from_ne_bytes(*bytes.get(offset..)?.first_chunk()?))
}

fn u32_at(bytes: &[u8], offset: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(offset..)?.first_chunk()?))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;
    use std::os::unix::net::{UnixListener, UnixStream};

    use super::super::process::Process;
    use super::*;

    #[test]
    fn only_connected_sockets_count_as_connections() {
        let dir = tempfile::tempdir().unwrap();
        let [called, idle] = ["called", "idle"].map(|name| dir.path().join(name));
        let listeners = [&called, &idle].map(|path| UnixListener::bind(path).unwrap());
        let _client = UnixStream::connect(&called).unwrap();
        let _accepted = listeners[0].accept().unwrap();

        let own = Process::at("/proc/self").descriptors().unwrap().sockets;
        let connections = UnixSockets::list().unwrap().connections_of(&own).unwrap();

        assert!(connections.include(called.metadata().unwrap().ino()));
        assert!(!connections.include(idle.metadata().unwrap().ino()));
    }

    #[test]
    fn connections_are_unknown_for_a_process_whose_sockets_are_not_listed() {
        let sockets = UnixSockets::list().unwrap();
        assert!(sockets.connections_of(&HashSet::from([u64::MAX])).is_none());
    }
}
