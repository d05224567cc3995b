//! Parses `/proc/PID/net/unix`.

use std::path::PathBuf;

/// The flag of a socket that accepts connections.
const LISTENING_FLAG: &str = "00010000";

/// A Unix socket that accepts connections.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Listener {
    /// The inode of the socket, which differs from the inode of the socket's file.
    pub inode: u64,
    /// The path that the socket was bound to, as its process sees it. The kubelet and our SDK bind
    /// a temporary name and then rename the file, so only the directory part of this path is
    /// reliable.
    pub bound_path: PathBuf,
}

impl Listener {
    /// Parses one line: address, references, protocol, flags, type, state, inode and path. Returns
    /// `None` for a connection, and for a socket that has no file.
    pub(super) fn parse(line: &str) -> Option<Self> {
        let fields: Vec<&str> = line.splitn(7, ' ').collect();
        let [_, _, _, flags, _, _, rest] = fields[..] else {
            return None;
        };
        // The inode is padded with spaces, and the path may contain spaces.
        let (inode, path) = rest.trim_start().split_once(' ')?;

        let is_abstract = path.starts_with('@');
        if flags != LISTENING_FLAG || is_abstract {
            return None;
        }
        Some(Self {
            inode: inode.parse().ok()?,
            bound_path: path.into(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn connections_and_abstract_sockets_are_not_listeners() {
        assert!(Listener::parse("0: 00000002 00000000 00010000 0001 01   152 /a").is_some());
        assert!(Listener::parse("0: 00000003 00000000 00000000 0001 03   152 /a").is_none());
        assert!(Listener::parse("0: 00000002 00000000 00010000 0001 01   152 @a").is_none());
    }
}
