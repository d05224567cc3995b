//! Measures one run of a command.

use std::process::Command;
use std::time::{Duration, Instant};

use nodeplug_testkit::{Process, usage};

use crate::figure::Figure;

/// How often a process's peak memory is sampled. It can be read only while the process runs.
const SAMPLING_PERIOD: Duration = Duration::from_millis(2);

/// The time and the memory of one run of a command.
pub(crate) struct Cost {
    time: Duration,
    /// In MiB.
    peak_memory: f64,
}

impl Cost {
    /// Runs a command, which must succeed.
    pub(crate) fn measure(command: &mut Command) -> Self {
        Self::measure_with_status(command, 0)
    }

    /// Runs a command, which must exit with `status`.
    pub(crate) fn measure_with_status(command: &mut Command, status: i32) -> Self {
        let started = Instant::now();
        let mut process = Process::spawn(command);
        let mut peak_memory = 0_f64;
        while process.is_running() {
            peak_memory = peak_memory.max(usage::memory(process.id()).peak);
            std::thread::sleep(SAMPLING_PERIOD);
        }

        assert_eq!(process.wait(), Some(status));
        Self {
            time: started.elapsed(),
            peak_memory,
        }
    }

    pub(crate) fn time_figure(&self, label: &str) -> Figure {
        Figure::time(label, self.time)
    }

    pub(crate) fn memory_figure(&self, label: &str) -> Figure {
        Figure::new(label, self.peak_memory, "MiB")
    }
}
