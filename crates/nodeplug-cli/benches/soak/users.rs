//! Several users, each on a thread, so that their requests overlap with all other events.

use std::collections::BTreeMap;
use std::fs;
use std::sync::{Arc, Mutex, mpsc};

use nodeplug_testkit::eventually;
use serde_json::json;

use crate::drivers::{CSI_DRIVER, DEVICES, RESOURCE};
use crate::host::ROOT;
use crate::user::{Promised, Request, User, VOLUMES, ask_host};

const USERS: usize = 4;
/// How many requests one user may fall behind, before the events wait for it.
const BACKLOG: usize = 4;
/// In a short run, fewer may all fall into a time when their driver is away.
const MANY_REQUESTS: usize = 100;

enum Order {
    Try(Request),
    /// Make every request until it succeeds, end with nothing, and say so.
    GiveBack(mpsc::Sender<()>),
}

#[derive(Default)]
struct Count {
    made: usize,
    succeeded: usize,
}

/// The random requests of each kind.
type Tally = Arc<Mutex<BTreeMap<&'static str, Count>>>;

pub(crate) struct Users {
    /// Sending fails once a user has panicked.
    orders: Vec<mpsc::SyncSender<Order>>,
    tally: Tally,
}

impl Users {
    pub(crate) fn start() -> Self {
        let (promised, tally) = (Promised::default(), Tally::default());
        let mut orders = Vec::new();
        for number in 0..USERS {
            let (sender, receiver) = mpsc::sync_channel(BACKLOG);
            let (user, tally) = (User::new(number, promised.clone()), tally.clone());
            std::thread::spawn(move || follow(user, receiver, &tally));
            orders.push(sender);
        }
        Self { orders, tally }
    }

    pub(crate) fn make_a_request(&self, rng: &mut fastrand::Rng) {
        let volume = rng.choice(VOLUMES).unwrap();
        // With more unmounts than mounts, a volume often has no user, and is unstaged.
        let request = match rng.u8(..8) {
            0..2 => Request::Mount(volume),
            2..5 => Request::Unmount(volume),
            5..7 => Request::Allocate,
            _ => Request::Release,
        };
        let user = &self.orders[rng.usize(..USERS)];
        user.send(Order::Try(request)).unwrap();
    }

    /// The host and the drivers have to be running.
    pub(crate) fn check_and_give_everything_back(&self) {
        // The users may never have got as far as making a volume.
        for volume in VOLUMES {
            let args = format!("volume create {volume} --driver {CSI_DRIVER} --wait 1m");
            ask_host(&args).unwrap();
        }
        self.check_that_each_can_mount();
        for volume in VOLUMES {
            ask_host(&format!("volume remove {volume} --wait 1m")).unwrap();
        }
        check_that_nothing_is_left();
    }

    /// Has each user mount every volume, and then end with nothing.
    pub(crate) fn check_that_each_can_mount(&self) {
        for user in &self.orders {
            let (done, is_done) = mpsc::channel();
            user.send(Order::GiveBack(done)).unwrap();
            is_done.recv().unwrap();
        }
    }

    /// Fails if a kind of request has never succeeded.
    pub(crate) fn tally(&self) -> String {
        let mut parts = Vec::new();
        for (kind, Count { made, succeeded }) in self.tally.lock().unwrap().iter() {
            let is_unchecked = *succeeded == 0 && *made >= MANY_REQUESTS;
            assert!(!is_unchecked, "none of the {kind} has succeeded");
            parts.push(format!("{succeeded} of {made} {kind} succeeded"));
        }
        parts.join(", ")
    }
}

fn follow(mut user: User, orders: mpsc::Receiver<Order>, tally: &Tally) {
    for order in orders {
        match order {
            Order::Try(request) => {
                let result = user.ask(request);
                let mut tally = tally.lock().unwrap();
                let count = tally.entry(kind_of(request)).or_default();
                count.made += 1;
                count.succeeded += usize::from(result.is_ok());
            }
            Order::GiveBack(done) => {
                give_back(&mut user);
                done.send(()).unwrap();
            }
        }
    }
}

/// The mounts come first, to show that the kills have left no volume unusable.
fn give_back(user: &mut User) {
    let mut requests = Vec::from(VOLUMES.map(Request::Mount));
    requests.extend(VOLUMES.map(Request::Unmount));
    requests.push(Request::Release);
    for request in requests {
        eventually(&format!("{request:?} succeeds"), || {
            user.ask(request).is_ok()
        });
    }
}

fn kind_of(request: Request) -> &'static str {
    match request {
        Request::Mount(_) => "mounts",
        Request::Unmount(_) => "unmounts",
        Request::Allocate => "allocations",
        Request::Release => "releases",
    }
}

fn check_that_nothing_is_left() {
    let table = fs::read_to_string("/proc/self/mountinfo").unwrap();
    let is_leaked =
        |line: &&str| line.contains(ROOT) && !line.contains(&format!("{ROOT}/volumes "));
    let leaked: Vec<_> = table.lines().filter(is_leaked).collect();
    assert_eq!(leaked, [""; 0]);

    let staging = format!("plugins/kubernetes.io/csi/{CSI_DRIVER}");
    for dir in ["mounts", "volumes", &staging] {
        let left: Vec<_> = fs::read_dir(format!("{ROOT}/{dir}")).unwrap().collect();
        assert!(left.is_empty(), "{left:?}");
    }

    // One owner can have them all only if no other has any.
    ask_host(&format!(
        "device allocate {RESOURCE} --owner last --count {DEVICES}"
    ))
    .unwrap();
    ask_host("device release --owner last").unwrap();
    let file = fs::read(format!("{ROOT}/device-allocations.json")).unwrap();
    let file: serde_json::Value = serde_json::from_slice(&file).unwrap();
    assert_eq!(file["allocations"], json!([]));
}
