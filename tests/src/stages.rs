//! Parts of a test that share a set-up which is too dear to repeat.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Instant;

/// A stage that fails does not stop the next. When this is dropped, it prints each stage's result, and fails the test
/// if one has failed. So make it after the cluster, which then prints its logs.
#[derive(Default)]
pub struct Stages {
    report: Vec<String>,
    failed: Vec<String>,
}

impl Stages {
    /// Returns whether the stage has passed.
    pub fn run(&mut self, name: &str, stage: impl FnOnce()) -> bool {
        println!("stage: {name}");
        let started = Instant::now();
        let outcome = catch_unwind(AssertUnwindSafe(stage));
        // The panic's own message goes to the other stream, where nothing says which stage it is of.
        if let Some(message) = outcome.as_ref().err().and_then(|panic| panic.downcast_ref::<String>()) {
            println!("it has failed: {message}");
        }
        let passed = outcome.is_ok();
        let result = if passed { "ok" } else { "FAILED" };
        self.report.push(format!("{result:6} {:4} s  {name}", started.elapsed().as_secs()));
        if !passed {
            self.failed.push(name.into());
        }
        passed
    }
}

impl Drop for Stages {
    fn drop(&mut self) {
        println!("{}", self.report.join("\n"));
        assert!(self.failed.is_empty() || std::thread::panicking(), "these stages have failed: {:?}", self.failed);
    }
}
