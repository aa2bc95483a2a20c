//! Child processes that do not outlive their test.

use std::{
    env, fs,
    process::{Child, Command, ExitStatus, Output, Stdio},
};

use rlimit::{Resource, prlimit};

use super::eventually;

/// The built binary, blind to any `RABBITGATE_*` variables of whoever runs the tests.
pub fn rabbitgate_command() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_rabbitgate"));
    for (name, _) in env::vars_os() {
        if name.to_string_lossy().starts_with("RABBITGATE_") {
            command.env_remove(name);
        }
    }
    command
}

/// Runs a command to its end without holding up the test's other tasks.
pub async fn output_of(mut command: Command) -> Output {
    tokio::task::spawn_blocking(move || command.output()).await.unwrap().unwrap()
}

/// Killed when dropped. Memory and descriptors come from Linux's /proc.
pub struct Process(Child);

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        let child = command.stdin(Stdio::null()).spawn();
        Self(child.unwrap_or_else(|error| panic!("cannot run {command:?}: {error}")))
    }

    /// Sends `TERM`, `HUP`, `STOP` or the like.
    pub fn signal(&self, name: &str) {
        let kill = format!("kill -s {name} {}", self.0.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success(), "{kill}");
    }

    /// From now on no write reaches past that offset in any file; `u64::MAX` lifts the limit. It
    /// stands in for a full disk, which takes privileges to make. See
    /// [`super::Launch::with_fillable_disk`].
    pub fn limit_file_size(&self, bytes: u64) {
        let (id, mut soft, mut hard) = (self.id().cast_signed(), 0, 0);
        prlimit(id, Resource::FSIZE, None, Some((&mut soft, &mut hard))).unwrap();
        prlimit(id, Resource::FSIZE, Some((bytes.min(hard), hard)), None).unwrap();
    }

    /// `kill -9`, and waits until it is gone.
    pub fn kill(&mut self) {
        // Both fail only if it has already ended.
        let _ = self.0.kill();
        let _ = self.0.wait();
    }

    pub fn is_running(&mut self) -> bool {
        self.0.try_wait().unwrap().is_none()
    }

    /// Waits for it to end by itself.
    pub async fn exit_status(&mut self) -> ExitStatus {
        eventually("the process to exit", async || !self.is_running()).await;
        self.0.wait().unwrap()
    }

    /// Blocks until it has ended, for use in `drop`.
    pub(super) fn reap(&mut self) {
        let _ = self.0.wait();
    }

    pub fn id(&self) -> u32 {
        self.0.id()
    }

    /// Resident memory, in bytes.
    pub fn rss(&self) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.id())).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap();
        line.trim_end_matches("kB").trim().parse::<u64>().unwrap() * 1024
    }

    pub fn threads(&self) -> usize {
        fs::read_dir(format!("/proc/{}/task", self.id())).unwrap().count()
    }

    pub fn descriptors(&self) -> usize {
        fs::read_dir(format!("/proc/{}/fd", self.id())).unwrap().count()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}
