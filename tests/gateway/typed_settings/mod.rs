//! A value is taken as typed, or refused by name.

mod charsets;
mod credentials;
mod environment;
mod expressions;
mod readiness;
mod values;

use toml::Table;

use crate::support::*;

/// For settings that are only checked.
fn unstarted(settings: &str) -> Launch {
    let url = format!("amqp://guest:guest@127.0.0.1:{}", Rabbit::shared().port);
    Gateway::on(&url).settings(settings)
}

/// What `config check` made of some settings.
struct Checked {
    code: Option<i32>,
    shown: String,
    said: String,
}

async fn check(launch: &Launch, variables: &[(&str, &str)]) -> Checked {
    let mut command = rabbitgate_command();
    command.args(["config", "check", "--config"]).arg(launch.path("rabbitgate.toml"));
    command.envs(variables.iter().copied());
    let output = output_of(command).await;
    Checked {
        code: output.status.code(),
        shown: String::from_utf8(output.stdout).unwrap(),
        said: String::from_utf8(output.stderr).unwrap(),
    }
}

impl Checked {
    /// Asserts that they passed, and returns the effective settings.
    #[track_caller]
    fn settings(&self) -> Table {
        assert_eq!(self.code, Some(0), "{}", self.said);
        self.shown.parse().unwrap()
    }

    #[track_caller]
    fn assert_refused(&self, words: &[&str]) {
        assert_eq!(self.code, Some(78), "expected a refusal with {words:?}, got:\n{}", self.said);
        for word in words {
            assert!(self.said.contains(word), "no mention of {word:?} in:\n{}", self.said);
        }
    }
}
