//! The process's log, which goes to standard error until a client says otherwise.

use std::fs::File;
use std::io::{self, Write};
use std::path::PathBuf;
use std::time::SystemTime;

use log::{LevelFilter, Log, Metadata, Record};
use parking_lot::RwLock;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::sink;

static STATE: RwLock<Option<State>> = RwLock::new(None);

/// How to log. What is left out stays as it is.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Logger {
    /// A file or a named pipe, in the place of standard error.
    #[schema(value_type = Option<String>)]
    pub log_path: Option<PathBuf>,
    /// `Off`, `Error`, `Warning`, `Info`, `Debug` or `Trace`, in any case.
    pub level: Option<String>,
    /// Whether each line has its level.
    pub show_level: Option<bool>,
    /// Whether each line has its place in the source.
    pub show_log_origin: Option<bool>,
    /// Only modules whose paths start with this are logged.
    pub module: Option<String>,
}

#[derive(Default)]
struct State {
    file: Option<File>,
    level: Option<LevelFilter>,
    settings: Logger,
    id: String,
}

/// Its filter holds until a client sets a level.
struct Sink(env_filter::Filter);

impl Log for Sink {
    fn enabled(&self, about: &Metadata) -> bool {
        let state = STATE.read();
        let (level, module) =
            state.as_ref().map_or((None, None), |it| (it.level, it.settings.module.as_ref()));
        // A guest could fill the log through the first.
        !about.target().starts_with("virtio_queue")
            && module.is_none_or(|module| about.target().starts_with(module))
            && level.map_or_else(|| self.0.enabled(about), |level| about.level() <= level)
    }

    fn log(&self, record: &Record) {
        if !self.enabled(record.metadata()) {
            return;
        }
        let state = STATE.read();
        let Some(State { file, settings, id, .. }) = state.as_ref() else {
            drop(state);
            return sink::to_stderr(&format!("brickvm: {}\n", record.args()));
        };
        let origin =
            || format!(":{}:{}", record.file().unwrap_or_default(), record.line().unwrap_or(0));
        let line = format!(
            "{} [{id}:{}{}{}] {}\n",
            humantime::format_rfc3339_nanos(SystemTime::now()),
            std::thread::current().name().unwrap_or("-"),
            if settings.show_level == Some(true) {
                format!(":{}", record.level())
            } else {
                String::new()
            },
            if settings.show_log_origin == Some(true) { origin() } else { String::new() },
            record.args(),
        );
        // A log that cannot be written is no reason to stop a guest.
        match file.as_ref() {
            Some(mut file) => drop(file.write_all(line.as_bytes())),
            None => sink::to_stderr(&line),
        }
    }

    fn flush(&self) {}
}

impl Logger {
    /// Starts the process's log, with the filter that `BRICKVM_LOG` gives.
    pub fn install() {
        let wanted = std::env::var("BRICKVM_LOG").unwrap_or("info".into());
        let filter = env_filter::Builder::new().parse(&wanted).build();
        log::set_max_level(filter.filter());
        let _ = log::set_logger(Box::leak(Box::new(Sink(filter))));
    }

    /// Changes the log. Its lines are in Firecracker's format from then on, and have the VMM's `id`.
    pub fn apply(self, id: &str) -> io::Result<()> {
        let parse = |level: &String| {
            let known = if level.eq_ignore_ascii_case("warning") { "warn" } else { level };
            let unknown =
                || format!("{level:?} is no level; use Off, Error, Warning, Info, Debug or Trace");
            known.parse::<LevelFilter>().map_err(|_| io::Error::other(unknown()))
        };
        let level = self.level.as_ref().map(parse).transpose()?;
        let file = self.log_path.as_deref().map(sink::open).transpose()?;
        level.into_iter().for_each(log::set_max_level);
        let mut state = STATE.write();
        let old = state.take().unwrap_or_default();
        let settings = Self {
            log_path: self.log_path.or(old.settings.log_path),
            level: self.level.or(old.settings.level),
            show_level: self.show_level.or(old.settings.show_level),
            show_log_origin: self.show_log_origin.or(old.settings.show_log_origin),
            module: self.module.or(old.settings.module),
        };
        *state = Some(State {
            file: file.or(old.file),
            level: level.or(old.level),
            settings,
            id: id.into(),
        });
        drop(state);
        log::info!("brickvm {} logs here", env!("CARGO_PKG_VERSION"));
        Ok(())
    }

    pub(crate) fn current() -> Option<Self> {
        STATE.read().as_ref().map(|state| state.settings.clone())
    }
}
