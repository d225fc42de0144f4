//! Builds an image once, atomically, and keeps it.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{self, Path, PathBuf};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};

use crate::Result;

pub(crate) const VARIABLE: &str = "BRICKVM_CACHE";

pub(crate) fn root() -> Result<PathBuf> {
    let default = || dirs::cache_dir().unwrap_or_else(std::env::temp_dir).join("brickvm");
    Ok(path::absolute(std::env::var_os(VARIABLE).map_or_else(default, PathBuf::from))?)
}

/// The folder that `build` fills. It is built again whenever `recipe` changes.
pub(crate) fn entry(
    name: &str,
    recipe: impl Hash,
    build: impl FnOnce(&Path) -> Result<()>,
) -> Result<PathBuf> {
    let mut hasher = DefaultHasher::new();
    recipe.hash(&mut hasher);
    let root = root()?;
    let folder = root.join(format!("{name}-{:016x}", hasher.finish()));
    // The lab sees the cache read-only, so a hit must not need the lock.
    if folder.exists() {
        return Ok(folder);
    }
    fs::create_dir_all(&root)?;
    let lock = File::create(root.join(format!("{name}.lock")))?;
    lock.lock()?;
    if !folder.exists() {
        let scratch = tempfile::tempdir_in(&root)?;
        with_progress(name, || build(scratch.path()))?;
        fs::rename(scratch.path(), &folder)?;
    }
    Ok(folder)
}

fn with_progress(name: &str, work: impl FnOnce() -> Result<()>) -> Result<()> {
    eprintln!("Making {name} (once; it is cached)");
    let style = ProgressStyle::with_template("  {spinner} {elapsed}").expect("a valid template");
    let (spinner, start) = (ProgressBar::new_spinner().with_style(style), Instant::now());
    spinner.enable_steady_tick(Duration::from_millis(100));
    let result = work();
    spinner.finish_and_clear();
    result.inspect(|()| eprintln!("  done in {:.0?}", start.elapsed()))
}
