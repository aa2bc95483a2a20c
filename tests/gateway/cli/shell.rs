//! A folder in which `rabbitgate` is on the path.

use std::{
    env,
    fs::{self, File},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use serde_json::Value;
use tempfile::{NamedTempFile, TempDir};

use crate::support::*;

pub struct Shell {
    dir: TempDir,
    port: u16,
}

impl Shell {
    /// Client commands go to this port, with the folder's ca.pem, client.pem and client.key.
    pub fn for_port(port: u16) -> Self {
        Self { dir: TempDir::new().unwrap(), port }
    }

    pub fn for_gateway(gateway: &Launch) -> Self {
        let shell = Self::for_port(gateway.port);
        shell.trust(&gateway.pki);
        shell
    }

    pub fn trust(&self, pki: &Pki) {
        self.write("ca.pem", pki.ca_pem());
        self.present(&pki.client("shell"));
    }

    pub fn present(&self, cert: &Cert) {
        self.write("client.pem", &cert.pem);
        self.write("client.key", &cert.key);
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path(name), contents).unwrap();
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    pub async fn run(&self, script: &str) -> Outcome {
        self.spawn(script).outcome().await
    }

    /// Asserts success, and gives standard output.
    pub async fn ok(&self, script: &str) -> String {
        self.run(script).await.exits(0, "").stdout
    }

    /// Asserts success, and parses each line of standard output.
    pub async fn json_lines(&self, script: &str) -> Vec<Value> {
        self.ok(script).await.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// What a terminal is sent, by standard output and error together.
    pub async fn on_terminal(&self, script: &str) -> Outcome {
        self.spawn_on_terminal(script).outcome().await
    }

    pub fn spawn_on_terminal(&self, script: &str) -> Job {
        self.write("typed.sh", script);
        self.spawn("TERM=xterm script -qec 'sh typed.sh' /dev/null")
    }

    /// Start the script with `exec` to send signals to its command.
    pub fn spawn(&self, script: &str) -> Job {
        self.spawn_into(script, None)
    }

    pub fn spawn_into(&self, script: &str, pipe: Option<Stdio>) -> Job {
        let [stdout, stderr] = [(); 2].map(|()| NamedTempFile::new().unwrap());
        let open = |file: &NamedTempFile| Stdio::from(File::create(file.path()).unwrap());
        let binaries = Path::new(env!("CARGO_BIN_EXE_rabbitgate")).parent().unwrap();
        let mut command = Command::new("sh");
        command.args(["-ec", script]).current_dir(self.dir.path()).env_clear().envs([
            ("PATH", format!("{}:{}", binaries.display(), env::var("PATH").unwrap())),
            ("RABBITGATE_ADDRESS", format!("localhost:{}", self.port)),
            ("RABBITGATE_CA", "ca.pem".to_owned()),
            ("RABBITGATE_CERT", "client.pem".to_owned()),
            ("RABBITGATE_KEY", "client.key".to_owned()),
        ]);
        command.stdout(pipe.unwrap_or_else(|| open(&stdout))).stderr(open(&stderr));
        Job { process: Process::spawn(&mut command), script: script.into(), stdout, stderr }
    }
}

pub struct Job {
    pub process: Process,
    script: String,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

impl Job {
    /// Its standard output so far.
    pub fn stdout(&self) -> String {
        fs::read_to_string(self.stdout.path()).unwrap()
    }

    pub async fn outcome(mut self) -> Outcome {
        let code = self.process.exit_status().await.code();
        let (stdout, stderr) = (self.stdout(), fs::read_to_string(self.stderr.path()).unwrap());
        Outcome { script: self.script, code, stdout, stderr }
    }
}

pub struct Outcome {
    script: String,
    code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    /// Asserts the exit status, and that standard error contains `mentions`.
    #[track_caller]
    pub fn exits(self, code: i32, mentions: &str) -> Self {
        let Self { script, stdout, stderr, .. } = &self;
        assert_eq!(self.code, Some(code), "{script}\n{stdout}{stderr}");
        assert!(stderr.contains(mentions), "{script}\nno mention of {mentions:?} in: {stderr}");
        self
    }
}
