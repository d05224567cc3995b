//! The command line of `kubectl nodeplug`, which kubectl runs as `kubectl-nodeplug`.

use std::ffi::OsString;
use std::path::Path;

/// What the help calls the program when kubectl has started it.
pub(crate) const PLUGIN_NAME: &str = "kubectl nodeplug";

pub(crate) fn is_plugin(args: &[OsString]) -> bool {
    let program = args.first().map(Path::new);
    program.is_some_and(|path| path.ends_with("kubectl-nodeplug"))
}

/// kubectl's users put `-n` and `--context` anywhere, and clap takes them only after their command.
pub(crate) fn move_doctor_first(args: &mut [OsString]) {
    let Some((_program, rest)) = args.split_first_mut() else {
        return;
    };
    let starts_with_flag = rest
        .first()
        .is_some_and(|arg| arg.as_encoded_bytes().starts_with(b"-"));
    if starts_with_flag && let Some(index) = rest.iter().position(|arg| arg == "doctor") {
        rest[..=index].rotate_right(1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn moved(line: &str) -> OsString {
        let mut args = Vec::from_iter(line.split(' ').map(OsString::from));
        move_doctor_first(&mut args);
        args.join(" ".as_ref())
    }

    #[test]
    fn flags_before_doctor_go_after_it() {
        assert_eq!(moved("k -n a doctor --pod b"), "k doctor -n a --pod b");
    }

    #[test]
    fn another_commands_value_stays_where_it_is() {
        assert_eq!(moved("k wait doctor"), "k wait doctor");
    }
}
