//! The seed of cloud-init's NoCloud data source: a FAT file system with the label `CIDATA`.

use std::io::{self, Cursor, Write};

use fatfs::{FileSystem, FormatVolumeOptions, FsOptions};
use serde_bytes::ByteBuf;

/// The most bytes of user data. The seed is saved and migrated with the VM's configuration, so it must
/// stay small.
pub const MAX_USER_DATA_SIZE: usize = 256 << 10;
/// Room for the file system's tables, and for the other files.
const OVERHEAD: usize = 48 << 10;

/// How user data may start, in lower case. cloud-init ignores any other in silence.
const FORMATS: [&[u8]; 10] = [
    b"#cloud-config",
    b"#!",
    b"#include",
    b"#cloud-boothook",
    b"#part-handler",
    b"## template: jinja",
    b"content-type:",
    b"mime-version:",
    b"from nobody",
    GZIP_MAGIC,
];
const GZIP_MAGIC: &[u8] = b"\x1f\x8b";

/// Runs early in each boot. It does what brickvm's kernel arguments do for a kernel that it boots.
const VENDOR_DATA: &str = "#cloud-boothook
#!/bin/sh
cd /sys/devices/system/memory || exit 0
echo auto-movable >/sys/module/memory_hotplug/parameters/online_policy
echo online >auto_online_blocks
for block in memory*/state; do grep -q online $block || echo online >$block; done
";

/// Why user data cannot be used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages say it")]
pub enum SeedError {
    #[error("it has more than {MAX_USER_DATA_SIZE} bytes; compress it with gzip, or use #include")]
    TooLarge,
    #[error("cloud-init would ignore it; its first line must be #cloud-config, or #! for a script")]
    UnknownFormat,
    #[error("it is not UTF-8; save it in that encoding")]
    Encoding,
    #[error("it is not valid YAML: {0}")]
    Yaml(yaml_rust2::ScanError),
    #[error("after #cloud-config it must have one set of `key: value` lines")]
    NotAMapping,
    #[error("a host name is up to 64 letters, digits, - and .")]
    Hostname,
}

/// Checks `user_data`, and returns it without a byte order mark and with Unix's line ends.
fn clean(user_data: &[u8]) -> Result<Vec<u8>, SeedError> {
    if user_data.len() > MAX_USER_DATA_SIZE {
        return Err(SeedError::TooLarge);
    }
    if user_data.starts_with(GZIP_MAGIC) {
        return Ok(user_data.to_vec());
    }
    let text = str::from_utf8(user_data).map_err(|_| SeedError::Encoding)?;
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    let start = text.trim_start().to_lowercase();
    if !FORMATS.iter().any(|format| start.as_bytes().starts_with(format)) {
        return Err(SeedError::UnknownFormat);
    }
    if start.lines().next().map(str::trim_end) == Some("#cloud-config") {
        check_yaml(&text)?;
    }
    Ok(text.trim_start().into())
}

/// Fails unless `text` is one YAML mapping, or empty. Its aliases are not expanded.
fn check_yaml(text: &str) -> Result<(), SeedError> {
    use yaml_rust2::Event::{DocumentStart, MappingStart, StreamEnd};

    let (mut parser, mut documents) = (yaml_rust2::parser::Parser::new_from_str(text), 0);
    loop {
        match parser.next_token().map_err(SeedError::Yaml)?.0 {
            StreamEnd => return Ok(()),
            DocumentStart => {
                documents += 1;
                let (first, _) = parser.peek().map_err(SeedError::Yaml)?;
                if documents > 1 || !matches!(first, MappingStart(..)) {
                    return Err(SeedError::NotAMapping);
                }
            }
            _ => {}
        }
    }
}

/// Returns the image of a seed with `user_data`, and with any `hostname`, for
/// [`crate::VmConfig::seed`].
///
/// The instance id follows from the user data. So a disk that is booted again keeps its SSH host keys,
/// and changed user data is applied anew.
pub fn cloud_init_seed(user_data: &[u8], hostname: Option<&str>) -> Result<ByteBuf, SeedError> {
    let user_data = clean(user_data)?;
    let mut meta_data = format!("instance-id: brickvm-{:08x}\n", crc32fast::hash(&user_data));
    if let Some(name) = hostname {
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-.".contains(&byte);
        if !(1..=64).contains(&name.len()) || !name.bytes().all(is_allowed) {
            return Err(SeedError::Hostname);
        }
        meta_data += &format!("local-hostname: \"{name}\"\n");
    }
    let mut image = vec![0; user_data.len().next_multiple_of(4096) + OVERHEAD];
    let mut fill = || -> io::Result<()> {
        let options = FormatVolumeOptions::new().volume_label(*b"CIDATA     ");
        fatfs::format_volume(Cursor::new(&mut image), options)?;
        let volume = FileSystem::new(Cursor::new(&mut image), FsOptions::new())?;
        for (name, contents) in [
            ("user-data", &user_data[..]),
            ("meta-data", meta_data.as_bytes()),
            ("vendor-data", VENDOR_DATA.as_bytes()),
        ] {
            volume.root_dir().create_file(name)?.write_all(contents)?;
        }
        volume.unmount()
    };
    fill().expect("the files fit");
    Ok(image.into())
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn user_data_as_windows_saves_it_gives_the_same_seed() {
        let [unix, windows] =
            ["#cloud-config\nhostname: a\n", "\u{feff}\r\n#cloud-config\r\nhostname: a\r\n"];
        assert_eq!(
            cloud_init_seed(unix.as_bytes(), None).unwrap(),
            cloud_init_seed(windows.as_bytes(), None).unwrap()
        );
    }

    #[test]
    fn user_data_that_cloud_init_would_ignore_is_refused_with_the_cause() {
        for (user_data, cause) in [
            (&b""[..], "first line"),
            (b"# cloud-config\nhostname: a", "first line"),
            (b"\xff\xfe#\0c\0", "UTF-8"),
            (b"#cloud-config\nusers:\n\t- a", "line 3"),
            (b"#cloud-config\nhostname:a", "key: value"),
            (&[b'#'; MAX_USER_DATA_SIZE + 1], "more than"),
        ] {
            let error = cloud_init_seed(user_data, None).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }

    #[test]
    fn mtools_reads_back_user_data_of_any_size() {
        let image = tempfile::NamedTempFile::new().unwrap();
        for size in [2, 4096, 100_001, MAX_USER_DATA_SIZE] {
            let user_data = [&b"#!"[..], &vec![b'x'; size - 2]].concat();
            std::fs::write(&image, cloud_init_seed(&user_data, None).unwrap()).unwrap();
            let read =
                Command::new("mtype").arg("-i").arg(image.path()).arg("::user-data").output();
            assert!(read.unwrap().stdout == user_data, "{size}");
        }
    }
}
