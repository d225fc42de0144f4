//! Runs the host's programs.

use std::process::{Command, Stdio};

use crate::{Error, Result};

/// A command that is also looked for in `sbin`, which Debian leaves out of users' `PATH`.
pub(crate) fn tool(program: &str) -> Command {
    let mut path = std::env::var_os("PATH").unwrap_or_default();
    path.push(":/usr/sbin:/sbin");
    let mut command = Command::new(program);
    command.env("PATH", path).env("LC_ALL", "C").stdin(Stdio::null());
    command
}

/// Runs `command` to its end, and returns its standard output.
pub(crate) fn output(command: &mut Command) -> Result<Vec<u8>> {
    let program = command.get_program().to_string_lossy().into_owned();
    match command.output() {
        Err(cause) => Err(Error::MissingTool { program, cause }),
        Ok(done) if done.status.success() => Ok(done.stdout),
        Ok(done) => {
            Err(Error::Tool { program, output: String::from_utf8_lossy(&done.stderr).into_owned() })
        }
    }
}

pub(crate) fn text(command: &mut Command) -> Result<String> {
    Ok(String::from_utf8_lossy(&output(command)?).into_owned())
}
