//! What the client's commands share: connecting, printing, and waiting for an operation to finish.

use anyhow::Result;
use clap::Args;

use super::connection::Connection;

/// A client command's own arguments, and the options for reaching the controller.
#[derive(Args)]
pub(super) struct ClientCommand<T: Args = NoArguments> {
    #[command(flatten)]
    arguments: T,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Args)]
pub(super) struct NoArguments {}

impl<T: Args> ClientCommand<T> {
    /// Creates the client, and runs `command` with it.
    pub(super) fn run(self, command: impl FnOnce(T, &rack::Client) -> Result<()>) -> Result<()> {
        command(self.arguments, &self.connection.client()?)
    }
}

#[derive(Args)]
pub(super) struct OutputFormat {
    /// Print JSON
    #[arg(long)]
    pub(super) json: bool,
}

impl OutputFormat {
    /// Fetches the list at `route`, and prints it as JSON, or as a table with one `row` for each
    /// item.
    pub(super) fn list<T, const N: usize>(
        self,
        client: &rack::Client,
        route: &str,
        header: [&str; N],
        row: impl Fn(T) -> [String; N],
    ) -> Result<()>
    where
        T: serde::de::DeserializeOwned,
    {
        if self.json {
            return print_line(format_args!("{:#}", client.get::<serde_json::Value>(route)?));
        }
        text::table::print(&header, client.get::<Vec<T>>(route)?.into_iter().map(row))
    }
}

#[derive(Args)]
pub(super) struct WaitOption {
    /// Return as soon as the operation has started
    #[arg(long)]
    no_wait: bool,
}

/// The state of an operation that a command is waiting for.
pub(super) enum Progress {
    /// The operation has finished, with this message for the user.
    Done(String),
    /// The operation continues. The controller may have said what it is waiting for.
    Pending(Option<String>),
}

impl WaitOption {
    /// Polls `check` until the operation is done, and prints its message. Logs each new reason for
    /// waiting. Returns at once with `--no-wait`.
    pub(super) fn until(&self, mut check: impl FnMut() -> Result<Progress>) -> Result<()> {
        if self.no_wait {
            return Ok(());
        }
        let (start, mut last) = (std::time::Instant::now(), None);
        loop {
            match check()? {
                Progress::Done(message) => return print_line(message),
                // A reason that passes at once is not worth a line.
                Progress::Pending(Some(reason))
                    if last.as_ref() != Some(&reason) && start.elapsed().as_secs() >= 2 =>
                {
                    log::info!("waiting: {}", last.insert(reason).replace(char::is_control, " "));
                }
                Progress::Pending(_) => {}
            }
            std::thread::sleep(std::time::Duration::from_millis(200));
        }
    }

    /// Deletes the VM or the group `name` at `route`, and waits until it is gone.
    pub(super) fn delete(
        &self,
        client: &rack::Client,
        route: &str,
        name: &rack::Name,
    ) -> Result<()> {
        client.delete(route)?;
        self.until(|| match client.get::<serde_json::Value>(route) {
            Err(rack::Error::Refused { status: 404, .. }) => {
                Ok(Progress::Done(format!("{name} has been deleted")))
            }
            view => Ok(Progress::Pending(view?["cause"].as_str().map(Into::into))),
        })
    }
}

/// Prints a line to standard output. Unlike `println!`, it returns an error if the pipe is closed.
pub(super) fn print_line(text: impl std::fmt::Display) -> Result<()> {
    use std::io::Write;
    Ok(writeln!(std::io::stdout(), "{text}")?)
}

/// Formats `value` for a table, with `-` for `None`.
pub(super) fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}
