//! Making a rack's certificates, and the option that names a host's.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;
use remote_mem::net::{Authority, Tls};

use crate::units::variable;

#[derive(Args)]
pub(crate) struct Arguments {
    /// The folder of the rack's authority, which is made if there is none. Keep it off the rack's hosts
    #[arg(value_name = "DIR")]
    folder: PathBuf,
    /// The names and addresses by which one host is reached, with commas between them. It gets a folder in
    /// DIR that is called after the first, for its --tls
    #[arg(long, value_name = "NAMES", required = true)]
    host: Vec<String>,
    /// For how long the hosts' certificates are valid
    #[arg(long, value_name = "N", default_value_t = 730, value_parser = clap::value_parser!(u16).range(1..=7300))]
    days: u16,
}

impl Arguments {
    pub(crate) fn run(self) -> Result<()> {
        let authority = Authority::open(&self.folder)
            .with_context(|| format!("cannot use {:?}", self.folder))?;
        self.host.iter().try_for_each(|names| {
            let names = Vec::from_iter(names.split(',').map(|name| name.trim().to_owned()));
            Ok(writeln!(io::stdout(), "{}", authority.admit(&names, self.days)?.display())?)
        })
    }
}

#[derive(Args, Clone, Default, PartialEq)]
pub(crate) struct TlsOption {
    /// Use mutual TLS, with the ca.pem, cert.pem and key.pem that `brickvm certificates` has put in this
    /// folder [variable: BRICKVM_TLS]
    #[arg(long, value_name = "DIR")]
    tls: Option<PathBuf>,
}

impl TlsOption {
    pub(crate) fn load(&self) -> Result<Option<Tls>> {
        let folder = self.tls.clone().or(variable("BRICKVM_TLS", str::parse)?);
        Ok(folder.as_deref().map(Tls::load).transpose()?)
    }
}
