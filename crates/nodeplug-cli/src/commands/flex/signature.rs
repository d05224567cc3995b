//! The calls of the Flexvolume protocol, and the arguments that the kubelet passes to each.

use crate::terminal::exit::CouldNotLook;

/// The argument that has the volume's options. Users may leave it out, hence the brackets.
const JSON: &str = "[JSON]";

const SIGNATURES: [Signature; 12] = [
    Signature::new("init", &[]),
    Signature::new("getvolumename", &[JSON]),
    Signature::new("attach", &[JSON, "NODE"]),
    Signature::new("isattached", &[JSON, "NODE"]),
    Signature::new("waitforattach", &["DEVICE", JSON]),
    Signature::new("mountdevice", &["DIR", "DEVICE", JSON]),
    Signature::new("mount", &["DIR", JSON]),
    Signature::new("unmount", &["DIR"]),
    Signature::new("unmountdevice", &["DIR"]),
    Signature::new("detach", &["VOLUME", "NODE"]),
    Signature::new("expandvolume", &[JSON, "DIR", "NEW_SIZE", "OLD_SIZE"]),
    Signature::new("expandfs", &[JSON, "DEVICE", "DIR", "NEW_SIZE", "OLD_SIZE"]),
];

/// A call, and the names of its arguments in order.
#[derive(Clone, Copy)]
pub(super) struct Signature {
    call: &'static str,
    arguments: &'static [&'static str],
}

impl Signature {
    const fn new(call: &'static str, arguments: &'static [&'static str]) -> Self {
        Self { call, arguments }
    }

    pub(super) fn of(call: &str) -> Result<Self, CouldNotLook> {
        for signature in SIGNATURES {
            if signature.call == call {
                return Ok(signature);
            }
        }
        let known = SIGNATURES.map(|signature| signature.call).join(", ");
        Err(CouldNotLook(format!(
            "there is no call {call:?}; use one of {known}"
        )))
    }

    /// How many arguments there are, with the JSON one.
    pub(super) fn argument_count(self) -> usize {
        self.arguments.len()
    }

    /// Which argument is the JSON one, if the call has it.
    pub(super) fn json_index(self) -> Option<usize> {
        self.arguments.iter().position(|&name| name == JSON)
    }

    pub(super) fn usage(self) -> String {
        format!("{} {}", self.call, self.arguments.join(" "))
    }
}

/// The list of calls at the end of `--help`.
pub(super) fn help() -> String {
    let mut text = String::from("Calls (leave JSON out to have it made from the flags):");
    for signature in SIGNATURES {
        text += &format!("\n  {}", signature.usage());
    }
    text
}
