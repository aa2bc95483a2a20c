//! `scripts/system-package`, on a path where every installer only notes how it was called.

use super::Shell;
use crate::support::*;

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/system-package");
const AS_USER: &str = "EUID=1000";
const INSTALL: &str =
    "apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install --yes haproxy";

/// The folder's `install.sh` runs the script with these variables. Bash takes EUID from among them,
/// so that it does not matter who runs the tests.
async fn machine_with(installer: &str, variables: &str) -> Shell {
    let shell = Shell::for_port(free_port());
    let stand_ins = format!(
        r#"mkdir bin; touch calls
        ln -s "$(command -v bash)" "$(command -v sh)" bin
        for name in sudo {installer}; do
            printf '#!/bin/sh\necho "%s $*" >> calls\n' $name > bin/$name
            chmod +x bin/$name
        done"#
    );
    shell.ok(&stand_ins).await;
    shell.write("install.sh", format!("env PATH=\"$PWD/bin\" {variables} '{SCRIPT}' haproxy"));
    shell
}

fn calls(shell: &Shell) -> String {
    String::from_utf8(shell.read("calls")).unwrap()
}

fn answering(answer: &str) -> String {
    format!("echo {answer} | script -qec 'sh install.sh' /dev/null")
}

#[tokio::test]
async fn with_nobody_to_ask_it_prints_the_command_and_runs_nothing() {
    for (installer, command) in [("apt-get", INSTALL), ("dnf", "dnf install --assumeyes haproxy")] {
        let shell = machine_with(installer, AS_USER).await;

        shell.run("sh install.sh").await.exits(69, &format!("sudo sh -c '{command}'"));

        assert_eq!(calls(&shell), "");
    }
}

#[tokio::test]
async fn on_a_terminal_it_shows_the_command_and_runs_it_only_after_a_yes() {
    let shell = machine_with("apt-get", AS_USER).await;

    for answer in ["", "n"] {
        let screen = shell.run(&answering(answer)).await.exits(69, "").stdout;
        assert!(screen.contains(&format!("Run \"sudo sh -c '{INSTALL}'\"?")), "{screen}");
        assert_eq!(calls(&shell), "");
    }

    shell.ok(&answering("y")).await;
    assert_eq!(calls(&shell), format!("sudo sh -c {INSTALL}\n"));
}

#[tokio::test]
async fn only_ci_set_to_true_stands_for_a_yes() {
    let shell = machine_with("apt-get", &format!("{AS_USER} CI=false")).await;
    shell.run("sh install.sh").await.exits(69, "is not installed");
    assert_eq!(calls(&shell), "");

    let shell = machine_with("apt-get", &format!("{AS_USER} CI=true")).await;
    shell.ok("sh install.sh").await;
    assert_eq!(calls(&shell), format!("sudo sh -c {INSTALL}\n"));
}

#[tokio::test]
async fn root_and_homebrew_install_without_sudo() {
    for (installer, user, expected) in [
        ("apt-get", "EUID=0", "apt-get update\napt-get install --yes haproxy\n"),
        ("brew", AS_USER, "brew install haproxy\n"),
    ] {
        let shell = machine_with(installer, user).await;

        shell.ok("sh install.sh").await;

        assert_eq!(calls(&shell), expected);
    }
}
