//! Prevents a new socket from being mistaken for the socket that it replaced.
//!
//! A socket that is bound again within one tick of the file system's clock can get the same inode
//! number and birth time as the old socket. Discovery therefore *pins* each recently created
//! socket: it holds the file open, so that the inode number cannot be reused.

use std::collections::VecDeque;
use std::fs::File;
use std::time::{Duration, Instant, SystemTime};

use crate::runtime::descriptor_limit;

/// How long a socket stays pinned. This is longer than one tick of the coarsest file system clock.
const PIN_DURATION: Duration = Duration::from_secs(2);
/// Each pin uses a file descriptor, so only the newest sockets are pinned.
const MAX_PINS: usize = 64;
/// The number of pins is also capped at the file descriptor limit divided by this number.
const DESCRIPTOR_LIMIT_DIVISOR: usize = 16;

/// The files that are held open, oldest first.
#[derive(Debug)]
pub(super) struct Pins {
    pins: VecDeque<Pin>,
    capacity: usize,
}

#[derive(Debug)]
struct Pin {
    pinned_at: Instant,
    _file: File,
}

impl Pins {
    pub(super) fn new() -> Self {
        Self {
            pins: VecDeque::new(),
            capacity: MAX_PINS.min(descriptor_limit() / DESCRIPTOR_LIMIT_DIVISOR),
        }
    }

    pub(super) fn pin_if_recent(&mut self, socket: File, ctime: SystemTime) {
        let is_recent = ctime.elapsed().is_ok_and(|age| age < PIN_DURATION);
        if !is_recent {
            return;
        }

        if self.pins.len() >= self.capacity {
            self.pins.pop_front();
        }
        self.pins.push_back(Pin {
            pinned_at: Instant::now(),
            _file: socket,
        });
    }

    pub(super) fn release_expired(&mut self) {
        self.pins
            .retain(|pin| pin.pinned_at.elapsed() < PIN_DURATION);
    }
}
