//! The command line of `kubectl nodeplug`, which kubectl runs as `kubectl-nodeplug`.

use std::ffi::OsString;
use std::path::Path;

/// The program's name in the help text when it runs as a kubectl plugin.
pub(crate) const BIN_NAME: &str = "kubectl nodeplug";

pub(crate) fn is_invoked_as_plugin(args: &[OsString]) -> bool {
    let program = args.first().map(Path::new);
    program.is_some_and(|path| path.ends_with("kubectl-nodeplug"))
}

/// Moves `doctor` in front of any leading flags. kubectl's users put `-n` and `--context` anywhere,
/// but clap accepts them only after the subcommand.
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

    fn reorder_args(line: &str) -> OsString {
        let mut args = Vec::from_iter(line.split(' ').map(OsString::from));
        move_doctor_first(&mut args);
        args.join(" ".as_ref())
    }

    #[test]
    fn flags_before_doctor_are_moved_after_it() {
        assert_eq!(
            reorder_args("k -n a doctor --pod b"),
            "k doctor -n a --pod b"
        );
    }

    #[test]
    fn doctor_as_an_argument_of_another_command_is_not_moved() {
        assert_eq!(reorder_args("k wait doctor"), "k wait doctor");
    }
}
