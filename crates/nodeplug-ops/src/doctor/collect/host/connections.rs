//! Finds the Unix sockets that a process is connected to, the same way as `ss -x`.
//!
//! The kubelet keeps a connection open to each registered device plugin, and since 1.34 to each DRA
//! driver. `/proc` does not show a socket's peer, so this uses the kernel's `sock_diag` interface.

use std::collections::HashSet;
use std::io;

use netlink_packet_core::{Emitable, NLM_F_DUMP, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload};
use netlink_packet_sock_diag::SockDiagMessage;
use netlink_packet_sock_diag::unix::nlas::Nla;
use netlink_packet_sock_diag::unix::{ShowFlags, StateFlags, UnixRequest, UnixResponse};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};

/// The kernel sends at most 32 KiB at a time.
const BUFFER_SIZE: usize = 64 << 10;

/// The Unix sockets of our network namespace.
pub(crate) struct UnixSockets(Vec<UnixSocket>);

struct UnixSocket {
    inode: u32,
    peer_inode: Option<u32>,
    /// The inode of the socket's file. An accepted connection has the same file as its listener.
    file_inode: Option<u32>,
}

/// The socket files that one process has a connection to.
#[derive(Debug, Default)]
pub(crate) struct Connections(HashSet<u32>);

impl Connections {
    pub(crate) fn contains(&self, file_inode: u64) -> bool {
        // The kernel reports only the low 32 bits of the inode.
        self.0.contains(&(file_inode as u32))
    }

    #[cfg(test)]
    pub(crate) fn from_inodes(file_inodes: &[u32]) -> Self {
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
        net::send(&socket, &dump_request(), SendFlags::empty())?;

        let mut sockets = Vec::new();
        let mut buffer = vec![0; BUFFER_SIZE];
        loop {
            let (length, _) = net::recv(&socket, &mut buffer[..], RecvFlags::empty())?;
            let mut messages = &buffer[..length];
            while !messages.is_empty() {
                let message = NetlinkMessage::deserialize(messages).map_err(io::Error::other)?;
                match message.payload {
                    NetlinkPayload::InnerMessage(SockDiagMessage::UnixResponse(response)) => {
                        sockets.push(UnixSocket::from_response(&response));
                    }
                    NetlinkPayload::Done(done) if done.code == 0 => return Ok(Self(sockets)),
                    _ => return Err(io::Error::other("this kernel does not list Unix sockets")),
                }
                // Each message is padded to 4 bytes.
                let length = (message.header.length as usize).next_multiple_of(4);
                messages = messages.get(length..).unwrap_or_default();
            }
        }
    }

    /// Returns the connections of the process whose socket inodes are `process_sockets`. Returns
    /// `None` if the process is in another network namespace.
    pub(crate) fn process_connections(
        &self,
        process_sockets: &HashSet<u64>,
    ) -> Option<Connections> {
        if !self
            .0
            .iter()
            .any(|socket| process_sockets.contains(&socket.inode.into()))
        {
            return None;
        }

        // The kernel creates both ends of a connection in the network namespace of the process that
        // connected, so the list includes the server's end even if the server runs in another
        // namespace. That end has the socket file's inode, and its peer is one of
        // `process_sockets`.
        let mut files = HashSet::new();
        for socket in &self.0 {
            if let (Some(peer), Some(file)) = (socket.peer_inode, socket.file_inode)
                && process_sockets.contains(&peer.into())
            {
                files.insert(file);
            }
        }
        Some(Connections(files))
    }
}

impl UnixSocket {
    fn from_response(response: &UnixResponse) -> Self {
        Self {
            inode: response.header.inode,
            peer_inode: response.peer(),
            file_inode: response.nlas.iter().find_map(file_inode),
        }
    }
}

fn file_inode(attribute: &Nla) -> Option<u32> {
    let Nla::Vfs(file) = attribute else {
        return None;
    };
    // The fields of `Vfs` are private, so take the inode from the start of its wire format.
    let mut bytes = vec![0; file.buffer_len()];
    file.emit(&mut bytes);
    Some(u32::from_ne_bytes(*bytes.first_chunk()?))
}

/// Builds a request for the file and the peer of every Unix socket.
fn dump_request() -> Vec<u8> {
    let mut message = NetlinkMessage::from(SockDiagMessage::UnixRequest(UnixRequest {
        // `StateFlags::all()` leaves out sockets that are neither listening nor connected.
        state_flags: StateFlags::from_bits_retain(u32::MAX),
        show_flags: ShowFlags::VFS | ShowFlags::PEER,
        // These two fields only matter in a request for one socket.
        inode: 0,
        cookie: [0; 8],
    }));
    message.header.flags = NLM_F_REQUEST | NLM_F_DUMP;
    message.finalize();

    let mut bytes = vec![0; message.buffer_len()];
    message.serialize(&mut bytes);
    bytes
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;
    use std::os::unix::net::{UnixListener, UnixStream};

    use super::*;
    use nodeplug_util::procfs::Process;

    #[test]
    fn only_connected_sockets_count_as_connections() {
        let dir = tempfile::tempdir().unwrap();
        let [connected, idle] = ["called", "idle"].map(|name| dir.path().join(name));
        let listeners = [&connected, &idle].map(|path| UnixListener::bind(path).unwrap());
        let _client = UnixStream::connect(&connected).unwrap();
        let _accepted = listeners[0].accept().unwrap();

        let own = Process::from_dir("/proc/self")
            .descriptors()
            .unwrap()
            .socket_inodes;
        let connections = UnixSockets::list()
            .unwrap()
            .process_connections(&own)
            .unwrap();

        assert!(connections.contains(connected.metadata().unwrap().ino()));
        assert!(!connections.contains(idle.metadata().unwrap().ino()));
    }

    #[test]
    fn connections_are_unknown_for_a_process_whose_sockets_are_not_listed() {
        let sockets = UnixSockets::list().unwrap();
        assert!(
            sockets
                .process_connections(&HashSet::from([u64::MAX]))
                .is_none()
        );
    }
}
