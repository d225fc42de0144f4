//! `brickvm shared`, which creates shared segments, and works on them through their files.

use std::ffi::OsString;
use std::fs;
use std::io::{self, Read, Seek, Write};
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStringExt;
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, Subcommand};
use net::Endpoint;
use remote_mem::compute::{self, Builtin, Call, Function};
use remote_mem::{LeaseSettings, SharedAccess, SharedReader, SharedSegment, SharedSession};
use rest::Client;
use serde_json::json;
use text::{table, units};
use vmm::{Access, SharedFile, SharedMemory};

use crate::checkpoint::{Connection, Socket};
use crate::run::read_at_most;

/// The bytes that are read or written at once.
const CHUNK_SIZE: usize = 2 << 20;
/// The syntax of a segment that a VM is to attach.
pub(crate) const ATTACHMENT_SYNTAX: &str =
    "FILE[,readonly][,id=NAME][,access=paged|direct][,cache=SIZE]";

#[derive(Args)]
pub(crate) struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Create a segment of zeros. The file names its bricks, and holds the key for writing
    Create {
        #[command(flatten)]
        target: Target,
        /// A brick to keep a replica on
        #[arg(long, value_name = "URL", required = true)]
        brick: Vec<Endpoint>,
        /// The segment's size, in whole pages of 4 KiB
        #[arg(long, value_parser = units::parse_bytes)]
        size: usize,
        /// Copies of the segment, each on another brick [default: 2 with two bricks or more]
        #[arg(long, value_name = "N")]
        replicas: Option<usize>,
    },
    /// Write a second file, whose key only reads the segment
    Reader {
        /// The segment's file
        file: PathBuf,
        /// The file to create
        reader: PathBuf,
    },
    /// Show a segment's size, its bricks and its state
    Show {
        #[command(flatten)]
        target: Target,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Copy standard input into a segment
    Write {
        #[command(flatten)]
        target: Target,
        /// Where to start, in bytes or as a size like 4K
        #[arg(long, value_name = "N", default_value = "0", value_parser = units::parse_bytes)]
        offset: usize,
    },
    /// Copy a segment to standard output
    Read {
        #[command(flatten)]
        target: Target,
        #[command(flatten)]
        range: RangeOptions,
    },
    /// Have the brick run a function over a segment, and print the result. The brick needs --compute
    Compute {
        #[command(flatten)]
        target: Target,
        #[command(flatten)]
        call: CallOptions,
    },
    /// Attach a segment to the VM at --api-sock
    Attach {
        #[arg(value_name = ATTACHMENT_SYNTAX, value_parser = parse_attachment, help = "The segment's file")]
        memory: SharedMemory,
        #[command(flatten)]
        vmm: Socket,
    },
    /// Detach a segment from the VM at --api-sock, once its guest has given it up
    Detach {
        /// The id that it was attached with
        #[arg(value_parser = parse_id)]
        id: String,
        #[command(flatten)]
        vmm: Socket,
    },
    /// Give a segment its replicas again, or move it to other bricks. A replica that does not answer is given up
    Repair {
        #[command(flatten)]
        target: Target,
        /// A brick that is to have a replica. The segment leaves all others
        #[arg(long, value_name = "URL", required = true)]
        brick: Vec<Endpoint>,
    },
    /// Free a segment, and remove its file
    Delete {
        #[command(flatten)]
        target: Target,
        /// Do so even if VMs have it attached, or its bricks do not answer
        #[arg(long)]
        force: bool,
    },
}

/// A segment's file.
#[derive(Args)]
struct Target {
    /// The segment's file
    file: PathBuf,
    #[command(flatten)]
    connection: Connection,
}

impl Target {
    fn open(&self) -> Result<(SharedSegment, LeaseSettings)> {
        Ok((SharedFile::read(&self.file)?, self.connection.lease_settings()?))
    }

    /// Like [`Self::open`], but fails if the file's key only reads.
    fn open_for_writing(&self) -> Result<(SharedSegment, LeaseSettings)> {
        let (segment, settings) = self.open()?;
        ensure!(segment.is_writable(), "the key in {:?} is only for reading", self.file);
        Ok((segment, settings))
    }
}

#[derive(Args)]
struct RangeOptions {
    /// Where to start, in bytes or as a size like 4K
    #[arg(long, value_name = "N", default_value = "0", value_parser = units::parse_bytes)]
    offset: usize,
    /// How many bytes [default: up to the end]
    #[arg(long, value_name = "N", value_parser = units::parse_bytes)]
    length: Option<usize>,
}

impl RangeOptions {
    fn within(&self, segment: &SharedSegment) -> Result<Range<usize>> {
        let length = self.length.unwrap_or(segment.size().saturating_sub(self.offset));
        compute::Error::check_range(self.offset, length, segment.size(), "segment")?;
        Ok(self.offset..self.offset + length)
    }
}

#[derive(Args)]
struct CallOptions {
    /// sum, search, checksum, fill or copy; or the file of a WebAssembly module, as a binary or as text
    #[arg(long, value_name = "NAME|MODULE")]
    function: PathBuf,
    #[command(flatten)]
    range: RangeOptions,
    /// What to search for, what to fill with, or a module's argument
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    argument: Option<OsString>,
    /// Like --argument, from a file
    #[arg(long, value_name = "FILE", conflicts_with = "argument")]
    argument_file: Option<PathBuf>,
    /// The offset to copy to
    #[arg(long, value_name = "N", value_parser = units::parse_bytes, required_if_eq("function", "copy"), conflicts_with_all = ["argument", "argument_file"])]
    to: Option<usize>,
}

impl CallOptions {
    fn call(self, segment: &SharedSegment) -> Result<Call> {
        let name = &self.function;
        let function = match name.to_string_lossy().parse() {
            Ok(builtin) => Function::Builtin(builtin),
            Err(unknown) => Function::Module(
                read_at_most(name, compute::MAX_MODULE_SIZE)
                    .with_context(|| format!("{unknown}, and no module"))?,
            ),
        };
        ensure!(
            self.to.is_none() || function == Function::Builtin(Builtin::Copy),
            "--to is only for copy"
        );
        let argument = match (self.argument, self.argument_file, self.to) {
            (Some(text), ..) => text.into_vec(),
            (_, Some(path), _) => read_at_most(&path, compute::MAX_ARGUMENT_SIZE)
                .with_context(|| format!("cannot read {path:?}"))?,
            (.., to) => to.map_or(Vec::new(), |to| to.to_le_bytes().into()),
        };
        Ok(Call { function, range: self.range.within(segment)?, argument })
    }
}

/// Reads [`ATTACHMENT_SYNTAX`] from the end, so that a path may have commas of its own. The default id is
/// made from the file's name.
pub(crate) fn parse_attachment(mut text: &str) -> Result<SharedMemory, String> {
    let mut memory = SharedMemory::default();
    while let Some((rest, option)) = text.rsplit_once(',') {
        match option.split_once('=').unwrap_or((option, "on")) {
            ("readonly" | "read-only", value @ ("on" | "off")) => memory.read_only = value == "on",
            ("id", id) => memory.id = parse_id(id)?,
            ("access", "paged") => memory.access = Some(Access::Paged),
            ("access", "direct") => memory.access = Some(Access::Direct),
            ("cache", size) => memory.cache_mib = Some(units::parse_mib(size)?),
            _ if Path::new(text).exists() => break,
            _ => return Err(format!("{option:?} is no option; write {ATTACHMENT_SYNTAX}")),
        }
        text = rest;
    }
    memory.path = path::absolute(text).map_err(|error| error.to_string())?;
    if memory.id.is_empty() {
        memory.id = name_of(&memory.path);
    }
    Ok(memory)
}

fn is_allowed_in_id(letter: char) -> bool {
    letter.is_ascii_alphanumeric() || "-_.".contains(letter)
}

fn parse_id(text: &str) -> Result<String, String> {
    if text.is_empty() || !text.chars().all(is_allowed_in_id) {
        return Err("an id has letters, digits, dots, hyphens and underscores".into());
    }
    Ok(text.into())
}

/// Returns the name of a file without its extension, as far as that can be an id.
fn name_of(file: &Path) -> String {
    let stem = file.file_stem().unwrap_or_default().to_string_lossy();
    stem.chars()
        .map(|letter| if is_allowed_in_id(letter) { letter } else { '_' })
        .take(64)
        .collect()
}

fn create(
    target: &Target,
    bricks: &[Endpoint],
    size: usize,
    replicas: Option<usize>,
) -> Result<()> {
    let (file, mut settings) =
        (SharedFile::create(&target.file)?, target.connection.lease_settings()?);
    (settings.name, settings.replicas) =
        (name_of(&target.file), replicas.unwrap_or(bricks.len().min(2)));
    let mut segment = SharedSegment::create(bricks, size, &settings)?;
    Ok(file.write(&segment).inspect_err(|_| drop(segment.delete(true, &settings)))?)
}

fn show(target: &Target, as_json: bool) -> Result<()> {
    let (mut segment, settings) = target.open()?;
    let status = segment.status(&settings)?;
    let trouble = status.trouble.clone().or_else(|| match status.lost_replicas {
        0 => (!status.is_healthy).then(|| "it is being copied".into()),
        lost => Some(format!("it has lost {lost} of its replicas; use `brickvm shared repair`")),
    });
    if as_json {
        let all = json!({
            "id": status.id.to_string(), "name": status.name, "size_bytes": status.size,
            "read_only": !segment.is_writable(), "bricks": status.bricks, "attached": status.attached,
            "is_healthy": trouble.is_none(), "trouble": trouble,
        });
        return Ok(writeln!(io::stdout(), "{all:#}")?);
    }
    let key = if segment.is_writable() { "writes" } else { "only reads" };
    let bricks = Vec::from_iter(status.bricks.iter().map(Endpoint::to_string)).join(", ");
    let row = [
        status.id.to_string(),
        status.name,
        units::format_bytes(status.size),
        key.into(),
        status.attached.to_string(),
        bricks,
        trouble.unwrap_or("healthy".into()),
    ];
    table::print(&["ID", "NAME", "SIZE", "KEY", "ATTACHED", "BRICKS", "STATE"], [row])
}

/// Returns how many bytes are left of standard input, if that is a regular file.
fn input_size() -> Option<usize> {
    let mut file = fs::File::from(io::stdin().as_fd().try_clone_to_owned().ok()?);
    let size = file.metadata().ok().filter(fs::Metadata::is_file)?.len();
    size.saturating_sub(file.stream_position().ok()?).try_into().ok()
}

fn write(target: &Target, start: usize) -> Result<()> {
    let (segment, settings) = target.open_for_writing()?;
    let size = segment.size();
    compute::Error::check_range(start, input_size().unwrap_or(0), size, "segment")?;
    let session = SharedSession::attach(segment, SharedAccess::Unmapped, settings)?;
    session.activate();
    let copy = || {
        let (mut offset, mut chunk) = (start, Vec::new());
        while io::stdin()
            .take(CHUNK_SIZE as u64)
            .read_to_end(&mut chunk)
            .context("cannot read standard input")?
            > 0
        {
            if chunk.len() > size - offset {
                bail!(
                    "the input goes beyond the segment's {size} bytes; the first {} have been written",
                    offset - start
                );
            }
            session.write(offset, &chunk)?;
            offset += chunk.len();
            chunk.clear();
        }
        Ok(())
    };
    let copied = copy();
    session.close().map_err(Into::into).and(copied)
}

fn read(target: &Target, range: &RangeOptions) -> Result<()> {
    let (segment, settings) = target.open()?;
    let range = range.within(&segment)?;
    let (mut reader, mut buffer) = (SharedReader::new(segment, settings)?, vec![0; CHUNK_SIZE]);
    let mut output = fs::File::from(io::stdout().as_fd().try_clone_to_owned()?);
    for offset in range.clone().step_by(CHUNK_SIZE) {
        let chunk = &mut buffer[..CHUNK_SIZE.min(range.end - offset)];
        reader.read(offset, chunk)?;
        match output.write_all(chunk) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => break,
            result => result.context("cannot write to standard output")?,
        }
    }
    Ok(())
}

fn compute(target: &Target, options: CallOptions) -> Result<()> {
    let (mut segment, settings) = target.open()?;
    let call = options.call(&segment)?;
    let output = segment.compute(&call, &settings)?;
    match call.function {
        Function::Builtin(Builtin::Search) if output.value == Builtin::NOT_FOUND => {
            bail!("there is no match")
        }
        Function::Builtin(Builtin::Fill | Builtin::Copy) => Ok(()),
        _ if output.bytes.is_empty() => Ok(writeln!(io::stdout(), "{}", output.value)?),
        _ => Ok(io::stdout().write_all(&output.bytes).and_then(|()| io::stdout().flush())?),
    }
}

fn repair(target: &Target, bricks: &[Endpoint]) -> Result<()> {
    let ((mut segment, settings), file) =
        (target.open_for_writing()?, SharedFile::replace(&target.file)?);
    let result = segment.repair(bricks, &settings);
    file.write(&segment)?;
    Ok(result?)
}

impl Arguments {
    /// Runs the command. `client` returns a client of the VMM, given the socket that follows the command.
    pub(crate) fn run(self, client: impl FnOnce(Option<PathBuf>) -> Client) -> Result<()> {
        match self.command {
            Command::Create { target, brick, size, replicas } => {
                create(&target, &brick, size, replicas)
            }
            Command::Reader { file, reader } => {
                Ok(SharedFile::create(&reader)?.write(&SharedFile::read(&file)?.for_reading())?)
            }
            Command::Show { target, json } => show(&target, json),
            Command::Write { target, offset } => write(&target, offset),
            Command::Read { target, range } => read(&target, &range),
            Command::Compute { target, call } => compute(&target, call),
            Command::Attach {
                memory: SharedMemory { id, path, read_only, access, cache_mib, .. },
                vmm,
            } => {
                let path = path.to_str().context("the path is not UTF-8")?;
                let body = json!({ "path": path, "read_only": read_only, "access": access, "cache_mib": cache_mib });
                Ok(client(vmm.api_sock).put(&format!("/shared-memory/{id}"), body)?)
            }
            Command::Detach { id, vmm } => {
                Ok(client(vmm.api_sock).delete(&format!("/shared-memory/{id}"))?)
            }
            Command::Repair { target, brick } => repair(&target, &brick),
            Command::Delete { target, force } => {
                let (mut segment, settings) = target.open_for_writing()?;
                segment.delete(force, &settings)?;
                fs::remove_file(&target.file)
                    .with_context(|| format!("cannot remove {:?}", target.file))
            }
        }
    }
}
