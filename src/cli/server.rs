//! `serve` and `config`: the commands that read the gateway's settings.

use std::path::PathBuf;

use clap::{Args, Subcommand};

use super::{
    error::{Exit, Result},
    terminal,
};
use crate::{
    app::{self, ServeError},
    config::Settings,
};

#[derive(Args)]
struct SettingsFile {
    /// The settings, in TOML. Without it they come from the environment alone
    #[arg(short, long, env = "RABBITGATE_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
}

impl SettingsFile {
    fn load(&self) -> Result<Settings> {
        Ok(Settings::load(self.config.as_deref())?)
    }
}

#[derive(Args)]
#[command(after_help = "\
Examples:
  rabbitgate serve --config rabbitgate.toml
  RABBITGATE_SERVER__LISTEN=0.0.0.0:50051 rabbitgate serve --config rabbitgate.toml")]
pub struct Serve {
    #[command(flatten)]
    file: SettingsFile,
}

impl Serve {
    pub fn run(self) -> Result<()> {
        app::serve(self.file.load()?).map_err(|error| match error {
            ServeError::Config(error) => error.into(),
            ServeError::Start(message) => Exit::System.because(message),
        })
    }
}

const CHECK_EXAMPLE: &str = "Example:\n  rabbitgate config check --config rabbitgate.toml";

#[derive(Args)]
#[command(after_help = CHECK_EXAMPLE)]
pub struct Config {
    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    /// Check the settings as serve would, and show them with defaults filled in and secrets hidden
    #[command(after_help = CHECK_EXAMPLE)]
    Check(SettingsFile),
}

impl Config {
    pub fn run(self) -> Result<()> {
        let Action::Check(file) = self.action;
        let settings = file.load()?;
        app::check(&settings)?;
        settings.warnings.iter().for_each(terminal::warn);
        terminal::print(settings.render())
    }
}
