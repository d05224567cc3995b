//! The calls of the Flexvolume protocol, and the arguments that the kubelet passes to each.

use crate::terminal::exit::InconclusiveError;

/// The argument that contains the volume's options. The brackets show that users may omit it.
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

    pub(super) fn lookup(call: &str) -> Result<Self, InconclusiveError> {
        for signature in SIGNATURES {
            if signature.call == call {
                return Ok(signature);
            }
        }
        let known = SIGNATURES.map(|signature| signature.call).join(", ");
        Err(InconclusiveError(format!(
            "there is no call {call:?}; use one of {known}"
        )))
    }

    /// The number of arguments, including the JSON argument.
    pub(super) fn argument_count(self) -> usize {
        self.arguments.len()
    }

    /// The index of the JSON argument, if the call has one.
    pub(super) fn json_index(self) -> Option<usize> {
        self.arguments.iter().position(|&name| name == JSON)
    }

    pub(super) fn usage(self) -> String {
        format!("{} {}", self.call, self.arguments.join(" "))
    }
}

/// The list of calls at the end of `--help`.
pub(super) fn help() -> String {
    let mut text = String::from("Calls (omit JSON to build it from the flags):");
    for signature in SIGNATURES {
        text += &format!("\n  {}", signature.usage());
    }
    text
}
