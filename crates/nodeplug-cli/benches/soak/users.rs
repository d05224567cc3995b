//! Runs several users, each on its own thread, so that their requests overlap with all other
//! events.

use std::collections::BTreeMap;
use std::fs;
use std::sync::{Arc, Mutex, mpsc};

use nodeplug_testkit::eventually;
use serde_json::json;

use crate::drivers::{CSI_DRIVER, DEVICES, RESOURCE};
use crate::host::ROOT;
use crate::user::{DeviceOwners, Request, User, VOLUMES, run_command};

const USERS: usize = 4;
/// How many requests can queue for one user before the event loop waits for that user.
const BACKLOG: usize = 4;
/// Once this many requests of one kind have been sent, at least one must have succeeded. A smaller
/// number of requests could all have been sent while their driver was down.
const MIN_REQUESTS_TO_EXPECT_SUCCESS: usize = 100;

enum Instruction {
    Try(Request),
    /// Mount and unmount every volume and release all devices, retrying each request until it
    /// succeeds. Then signal the sender.
    MountThenReleaseAll(mpsc::Sender<()>),
}

#[derive(Default)]
struct Count {
    sent: usize,
    succeeded: usize,
}

/// Counts the random requests of each kind.
type Tally = Arc<Mutex<BTreeMap<&'static str, Count>>>;

pub(crate) struct Users {
    /// One channel to each user. Sending fails once that user has panicked.
    senders: Vec<mpsc::SyncSender<Instruction>>,
    tally: Tally,
}

impl Users {
    pub(crate) fn start() -> Self {
        let (device_owners, tally) = (DeviceOwners::default(), Tally::default());
        let mut instructions = Vec::new();
        for number in 0..USERS {
            let (sender, receiver) = mpsc::sync_channel(BACKLOG);
            let (user, tally) = (User::new(number, device_owners.clone()), tally.clone());
            std::thread::spawn(move || run_user(user, receiver, &tally));
            instructions.push(sender);
        }
        Self {
            senders: instructions,
            tally,
        }
    }

    pub(crate) fn send_random_request(&self, rng: &mut fastrand::Rng) {
        let volume = rng.choice(VOLUMES).unwrap();
        // With more unmounts than mounts, a volume often has no user and is unstaged.
        let request = match rng.u8(..8) {
            0..2 => Request::Mount(volume),
            2..5 => Request::Unmount(volume),
            5..7 => Request::Allocate,
            _ => Request::Release,
        };
        let user = &self.senders[rng.usize(..USERS)];
        user.send(Instruction::Try(request)).unwrap();
    }

    /// Checks that every user can still mount, and then that removing everything leaves nothing
    /// behind. The host and the drivers must be running.
    pub(crate) fn check_and_release_everything(&self) {
        // The users may never have succeeded in creating a volume.
        for volume in VOLUMES {
            let args = format!("volume create {volume} --driver {CSI_DRIVER} --wait 1m");
            run_command(&args).unwrap();
        }
        self.check_that_each_can_mount();
        for volume in VOLUMES {
            run_command(&format!("volume remove {volume} --wait 1m")).unwrap();
        }
        check_that_nothing_is_left();
    }

    /// Makes each user mount every volume, and then release everything.
    pub(crate) fn check_that_each_can_mount(&self) {
        for user in &self.senders {
            let (done, done_receiver) = mpsc::channel();
            user.send(Instruction::MountThenReleaseAll(done)).unwrap();
            done_receiver.recv().unwrap();
        }
    }

    /// Summarises the requests. Panics if many requests of one kind were sent and all failed.
    pub(crate) fn check_and_summarise_requests(&self) -> String {
        let mut parts = Vec::new();
        for (kind, Count { sent, succeeded }) in self.tally.lock().unwrap().iter() {
            let has_always_failed = *succeeded == 0 && *sent >= MIN_REQUESTS_TO_EXPECT_SUCCESS;
            assert!(!has_always_failed, "none of the {kind} has succeeded");
            parts.push(format!("{succeeded} of {sent} {kind} succeeded"));
        }
        parts.join(", ")
    }
}

fn run_user(mut user: User, instructions: mpsc::Receiver<Instruction>, tally: &Tally) {
    for instruction in instructions {
        match instruction {
            Instruction::Try(request) => {
                let result = user.request(request);
                let mut tally = tally.lock().unwrap();
                let count = tally.entry(request_kind(request)).or_default();
                count.sent += 1;
                count.succeeded += usize::from(result.is_ok());
            }
            Instruction::MountThenReleaseAll(done) => {
                mount_then_release_all(&mut user);
                done.send(()).unwrap();
            }
        }
    }
}

/// Releases all of a user's mounts and devices. It mounts every volume first, to show that killing
/// the host and the drivers has left no volume unusable.
fn mount_then_release_all(user: &mut User) {
    let mut requests = Vec::from(VOLUMES.map(Request::Mount));
    requests.extend(VOLUMES.map(Request::Unmount));
    requests.push(Request::Release);
    for request in requests {
        eventually(&format!("{request:?} succeeds"), || {
            user.request(request).is_ok()
        });
    }
}

fn request_kind(request: Request) -> &'static str {
    match request {
        Request::Mount(_) => "mounts",
        Request::Unmount(_) => "unmounts",
        Request::Allocate => "allocations",
        Request::Release => "releases",
    }
}

fn check_that_nothing_is_left() {
    let mount_table = fs::read_to_string("/proc/self/mountinfo").unwrap();
    let is_leaked =
        |line: &&str| line.contains(ROOT) && !line.contains(&format!("{ROOT}/volumes "));
    let leaked: Vec<_> = mount_table.lines().filter(is_leaked).collect();
    assert_eq!(leaked, [""; 0]);

    let staging = format!("plugins/kubernetes.io/csi/{CSI_DRIVER}");
    for dir in ["mounts", "volumes", &staging] {
        let leftovers: Vec<_> = fs::read_dir(format!("{ROOT}/{dir}")).unwrap().collect();
        assert!(leftovers.is_empty(), "{leftovers:?}");
    }

    // One owner can allocate all devices only if no other owner holds any.
    run_command(&format!(
        "device allocate {RESOURCE} --owner last --count {DEVICES}"
    ))
    .unwrap();
    run_command("device release --owner last").unwrap();
    let file = fs::read(format!("{ROOT}/device-allocations.json")).unwrap();
    let file: serde_json::Value = serde_json::from_slice(&file).unwrap();
    assert_eq!(file["allocations"], json!([]));
}
