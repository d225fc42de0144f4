//! The frame around what a snapshot or a checkpoint stores: a magic number, a 32-bit version, the
//! body, and a CRC-32 of all that. Numbers are little-endian.

/// One kind of stored data, at the version that this program writes.
pub(crate) struct StoredFormat {
    pub(crate) magic: [u8; 8],
    pub(crate) version: u32,
}

/// Why bytes are not of a [`StoredFormat`].
pub(crate) enum FrameError {
    Foreign,
    Checksum,
    /// The bytes are intact, but have this other version.
    Version(u32),
}

impl StoredFormat {
    /// Returns `body` between the header and the checksum.
    pub(crate) fn frame(&self, body: &[u8]) -> Vec<u8> {
        let mut bytes = [&self.magic[..], &self.version.to_le_bytes(), body].concat();
        bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
        bytes
    }

    /// Checks the frame of `bytes`, and returns its body.
    pub(crate) fn body<'a>(&self, bytes: &'a [u8]) -> Result<&'a [u8], FrameError> {
        let rest = bytes.strip_prefix(&self.magic).ok_or(FrameError::Foreign)?;
        let (version, rest) = rest.split_first_chunk().ok_or(FrameError::Checksum)?;
        let (body, checksum) = rest.split_last_chunk().ok_or(FrameError::Checksum)?;
        if crc32fast::hash(&bytes[..bytes.len() - checksum.len()]).to_le_bytes() != *checksum {
            return Err(FrameError::Checksum);
        }
        match u32::from_le_bytes(*version) {
            version if version == self.version => Ok(body),
            other => Err(FrameError::Version(other)),
        }
    }
}
