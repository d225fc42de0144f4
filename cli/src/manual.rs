//! `brickvm manual`: the man pages and the shells' completions, made from the definition of the arguments.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{Args, Command};
use clap_complete::Shell;

/// Where each shell looks, under `share`.
const COMPLETIONS: [(Shell, &str); 3] = [
    (Shell::Bash, "bash-completion/completions/brickvm"),
    (Shell::Zsh, "zsh/vendor-completions/_brickvm"),
    (Shell::Fish, "fish/vendor_completions.d/brickvm.fish"),
];

#[derive(Args)]
pub(crate) struct Arguments {
    /// A folder like /usr/local/share or ~/.local/share
    share: PathBuf,
}

impl Arguments {
    pub(crate) fn run(self, mut command: Command) -> Result<()> {
        let mut write = || {
            let pages = self.share.join("man/man1");
            fs::create_dir_all(&pages)?;
            clap_mangen::generate_to(command.clone().disable_help_subcommand(true), pages)?;
            COMPLETIONS.into_iter().try_for_each(|(shell, path)| {
                let (path, mut script) = (self.share.join(path), Vec::new());
                clap_complete::generate(shell, &mut command, "brickvm", &mut script);
                path.parent().into_iter().try_for_each(fs::create_dir_all)?;
                fs::write(path, script)
            })
        };
        write().with_context(|| format!("cannot write under {:?}", self.share))
    }
}
